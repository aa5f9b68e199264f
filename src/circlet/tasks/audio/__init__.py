"""Tile plans of the tasks for audio and time series."""
