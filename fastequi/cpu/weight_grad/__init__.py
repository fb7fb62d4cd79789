"""The sums of a weight's gradient."""
