"""Volumes, grids, transforms and their files."""
