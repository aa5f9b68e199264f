"""Sparse dictionaries: their models, coders and learners."""
