"""Programs of steps over buffers, which are the same for every device."""
