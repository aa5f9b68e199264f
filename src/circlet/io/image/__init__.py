"""Image and volume formats."""
