"""The rule that maps a padded position to a source index, for every device."""

from numba.extending import register_jitable

CONSTANT, CIRCULAR, REFLECT, SYMMETRIC, REPLICATE = range(5)
FILLED = -1
_MODES = 8  # an axis's number is its first side's mode, plus this many times its second's


@register_jitable
def source_index(position: int, size: int, modes: int) -> int:
    """Where `position` reads along an axis of `size` cells, or FILLED for the fill value."""
    if 0 <= position < size:
        return position
    mode = modes % _MODES if position < 0 else modes // _MODES
    if mode == CONSTANT:
        return FILLED
    if mode == CIRCULAR:
        return position % size
    if mode == REPLICATE or size == 1:
        return 0 if position < 0 else size - 1
    repeats_edge = 1 if mode == SYMMETRIC else 0
    period = 2 * (size - 1 + repeats_edge)
    folded = position % period
    return folded if folded < size else period - repeats_edge - folded


def mode_number(name: str) -> int:
    """Of a mode, or of one for each side, as in "constant/reflect"."""
    sides = [int(globals()[side.upper()]) for side in name.split("/")]
    return sides[0] + _MODES * sides[-1]


def is_filled(modes: int) -> bool:
    return CONSTANT in divmod(modes, _MODES)
