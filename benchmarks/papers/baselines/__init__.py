"""The methods that the papers compare with, and the solvers that they name."""
