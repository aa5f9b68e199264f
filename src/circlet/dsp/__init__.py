"""Transforms, patches, spectra and channel decorrelation."""
