"""GPU kernels: traced like the CPU's, and compiled by `numba.cuda`."""
