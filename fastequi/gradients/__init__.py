"""The transposes of a convolution, in its input and in its weight."""
