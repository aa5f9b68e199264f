"""Trained cascades: models, reference implementations and kernels."""
