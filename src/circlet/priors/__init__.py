"""Models as denoisers."""
