"""The tiles, transforms and error bounds of a convolution through spectra."""
