"""The commands. Each imports its implementation when it runs, so that `--help` does not import NumPy."""
