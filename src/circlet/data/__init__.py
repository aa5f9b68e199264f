"""Training data: batches, patch sampling and metadata."""
