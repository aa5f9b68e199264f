"""Solvers: half-quadratic splitting, conjugate gradients and SURE."""
