"""The kernels of a weight's gradient."""
