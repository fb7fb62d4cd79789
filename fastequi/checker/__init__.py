"""`check_equivariance`: shift an input, and find out why the output does not follow."""
