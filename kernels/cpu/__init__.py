"""The CPU kernels: Numba tasks that call traced vector routines."""
