"""Tile plans and their executors."""
