"""Measure translation equivariance, and the operations that keep it or break it."""
