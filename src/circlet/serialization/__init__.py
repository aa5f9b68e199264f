"""The model file, checkpoints and the pretrained models."""
