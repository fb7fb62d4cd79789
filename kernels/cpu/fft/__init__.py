"""The kernels of a convolution through spectra."""
