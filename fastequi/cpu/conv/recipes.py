"""Each structure of `rules.structure` as a list of weighted sums of shifted rows."""

import functools
from typing import NamedTuple

from ...kernels.rules import structure
from ...kernels.rules.structure import BOX_RADIX, CELL, FACTORS, MIRRORED_CELL, MIRRORED_COLUMN

# A sum is made for each row of the input, for each row of the output, or from such lines.
LEVEL, LINE, ACROSS = range(3)
INPUT = -1
ONE = structure.KIND  # whose place a one takes among a kernel's values


class Term(NamedTuple):
    source: int  # INPUT, or an earlier sum
    row: int  # the shift, in taps
    column: int
    value: int  # the weight, among the kernel's description and then its cells


class Sum(NamedTuple):
    stage: int
    terms: list[Term]
    reach: int = 0  # taps by which it is shorter than the input: down if LEVEL, and else across


class Shape(NamedTuple):
    rows: int
    columns: int
    terms: int

    def cell(self, row: int, column: int) -> int:
        return FACTORS + self.terms * (self.rows + self.columns) + row * self.columns + column


def _plain(shape: Shape) -> list[Sum]:
    taps = [(u, v) for v in range(shape.columns) for u in range(shape.rows)]
    return [Sum(LINE, [Term(INPUT, u, v, shape.cell(u, v)) for u, v in taps])]


def _separable(shape: Shape) -> list[Sum]:
    rows, columns, terms = shape
    starts = [FACTORS + term * (rows + columns) for term in range(terms)]
    down = [Sum(LINE, [Term(INPUT, u, 0, start + u) for u in range(rows)]) for start in starts]
    across = [Term(n, 0, v, at + rows + v) for n, at in enumerate(starts) for v in range(columns)]
    return [*down, Sum(ACROSS, across)]


def _symmetric(shape: Shape) -> list[Sum]:
    rows, columns, _ = shape
    pairs, halves = range((rows + 1) // 2), range((columns + 1) // 2)
    sums = []
    for u in pairs:
        mirrored = [Term(INPUT, rows - 1 - u, 0, MIRRORED_CELL)] * (u < rows - 1 - u)
        sums.append(Sum(LINE, [Term(INPUT, u, 0, CELL), *mirrored]))
    sums += [Sum(ACROSS, [Term(u, 0, 0, shape.cell(u, v)) for u in pairs]) for v in halves]
    terms = [
        Term(len(pairs) + min(v, columns - 1 - v), 0, v, ONE if v in halves else MIRRORED_COLUMN)
        for v in range(columns)
    ]
    return [*sums, Sum(ACROSS, terms)]


def _box(shape: Shape, copies_line: bool, runs_down: bool) -> list[Sum]:
    sums: list[Sum] = []

    def along(cells: int, source: int, stages: tuple[int, int]) -> None:
        def term(level: int, shift: int) -> Term:
            shifts = (0, shift) if stages[0] == ACROSS else (shift, 0)
            return Term(levels[level], *shifts, CELL if levels[level] == INPUT else ONE)

        levels, pieces = [source], structure.box_pieces(cells)
        for level in range(pieces[0][1]):
            terms = [term(level, i * BOX_RADIX**level) for i in range(BOX_RADIX)]
            levels.append(len(sums))
            sums.append(Sum(stages[0], terms, BOX_RADIX ** (level + 1) - 1))
        sums.append(Sum(stages[1], [term(level, first) for first, level in pieces]))

    if runs_down:
        sums.append(Sum(LINE, [Term(INPUT, u, 0, CELL) for u in range(shape.rows)]))
    else:
        along(shape.rows, INPUT, (LEVEL, LINE))
    if copies_line:
        sums.append(Sum(ACROSS, [Term(len(sums) - 1, 0, 0, ONE)]))
    along(shape.columns, len(sums) - 1, (ACROSS, ACROSS))
    return sums


def is_column(each: Sum, rows: int) -> bool:
    """Whether it takes one cell from each row of the window, in order."""
    return [term[:3] for term in each.terms] == [(INPUT, row, 0) for row in range(rows)]


@functools.lru_cache(64)
def recipe(kind: int, shape: Shape, has_strips: bool, runs_down: bool) -> list[Sum]:
    """The last sum is the result. A sum's sources all lie alike, which strips' lines do not."""
    if kind == structure.BOX:
        return _box(shape, has_strips, runs_down)
    makers = {structure.SEPARABLE: _separable, structure.SYMMETRIC: _symmetric}
    return makers.get(kind, _plain)(shape)
