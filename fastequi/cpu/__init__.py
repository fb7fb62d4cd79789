"""Planners that turn a problem into jobs for the CPU kernels."""
