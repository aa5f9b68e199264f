"""Circulant Gaussian mixtures: the models, EM and the Wiener pass."""
