"""Convolutional dictionaries: sparse coding and learning on whole signals."""
