"""Numba compilation, explicit vectors and small matrix products."""
