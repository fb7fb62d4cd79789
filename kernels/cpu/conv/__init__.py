"""The kernels of a convolution."""
