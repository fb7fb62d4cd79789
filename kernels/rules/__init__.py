"""The definitions that every device follows: padding, order of summation, rounding."""
