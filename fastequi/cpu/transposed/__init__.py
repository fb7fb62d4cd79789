"""The algorithms for the phases of a transposed convolution."""
