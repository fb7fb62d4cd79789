"""What a plan may assume of a weight's values. Kernels that differ only in scale share one."""

from typing import NamedTuple

from .dtypes import DType


class Structure(NamedTuple):
    kinds: bytes  # as in `rules.structure`: for each output channel, or one for all
    is_binding: bool  # whether the kinds fix the order of summation
    is_shared: bool = False  # whether all output channels have one kernel and one bias
    nonzeros: int = 0  # at least as many as a plain kernel has
    terms: int = 1  # of a separable kernel
    # Narrower types than the precision, where they give the same values.
    sum_type: DType | None = None
    scaling_type: DType | None = None
    divisor: int = 1  # of the result
