"""File-to-file processing, independent of the user interface."""
