"""What is computed from a final mask: the lesion-filled scan, regional loads and volumes."""
