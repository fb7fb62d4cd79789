"""GPU kernels: traced like the CPU's, and compiled by NVIDIA's NVVM."""
