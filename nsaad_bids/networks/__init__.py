"""Neural network graphs and their CPU inference."""
