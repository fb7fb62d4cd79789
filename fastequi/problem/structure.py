"""What a plan may assume of a weight's values."""

from typing import NamedTuple


class Structure(NamedTuple):
    rank: int
