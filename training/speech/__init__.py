"""The training recipe of the bundled speech model."""
