"""What `nan_policy="omit"` makes of its two sums."""

from ..ir.trace import Value, fma


def rescaled(values: Value, validity: Value, total: Value, bias: Value) -> Value:
    """Dividing first cannot overflow, and gives NaN where no cell is valid."""
    return fma(values / validity, total, bias)
