"""The kernels of pools, translation, sampling and locally connected layers."""
