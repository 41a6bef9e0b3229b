"""Data only: the built-in atlas and model."""
