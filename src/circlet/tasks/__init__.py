"""The public restoration tasks."""
