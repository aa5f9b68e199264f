"""Noise models and their estimators."""
