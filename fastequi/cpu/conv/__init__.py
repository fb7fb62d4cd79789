"""The algorithms for a convolution."""
