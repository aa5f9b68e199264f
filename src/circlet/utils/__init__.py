"""Validation, axes, array back ends, threads, files and progress."""
