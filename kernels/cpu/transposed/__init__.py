"""The kernels that join the phases of a transposed convolution."""
