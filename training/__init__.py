"""The recipes of the pretrained models."""
