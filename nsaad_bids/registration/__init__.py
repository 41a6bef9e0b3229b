"""Engines that align two volumes and return a transform."""
