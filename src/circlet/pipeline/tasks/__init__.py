"""The tasks of the commands, applied to a `SignalFile`."""
