"""A trained model and its stored format."""
