"""What all CPU kernels use: the launcher, staging, the register tiles and finishing."""
