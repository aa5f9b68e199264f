"""Cascade training by gradient descent."""
