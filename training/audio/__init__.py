"""The training recipe of the bundled audio cascades."""
