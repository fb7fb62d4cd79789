"""Make each output channel's table of taps, for the passes, from a weight and a bias."""

import math
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.conv.bands import Tap
from ...kernels.rules.structure import SCALE
from ...problem.arrays import Array
from ...problem.convolution import Problem
from ...problem.dtypes import DType
from . import analysis
from .recipes import ONE


class TapList(NamedTuple):
    taps: list[Tap]  # whose weights are indices, as in `recipes.Term`
    keeps_order: bool  # or else its zeros come last, and do not count


class TapTables:
    """A function of the weight and the bias. `lists` has each recipe's, by its kind."""

    def __init__(
        self, problem: Problem, lists: dict[int, list[TapList]], kinds: bytes, *types: DType
    ) -> None:
        """`kinds` are the channels', and `types` those of the sums and of their scaling."""
        self._problem, self._types, self._count = problem, types, len(kinds)
        self._recipes = []
        for kind, each in lists.items():
            entries = [
                (number, not keeps_order, *tap)
                for number, (taps, keeps_order) in enumerate(each)
                for tap in [Tap(0, ONE), *taps]  # the first will hold the count
            ]
            starts = np.cumsum([0, *(len(taps) + 1 for taps, _ in each[:-1])])
            channels = np.flatnonzero(np.frombuffer(kinds, np.uint8) == kind)
            self._recipes.append((channels, starts, *np.array(entries).T))
        self.entries = 1 + max(len(recipe[-1]) for recipe in self._recipes)

    def __call__(self, weight: Array, bias: Array | None = None) -> Array:
        found, (dtype, scaling_type) = analysis.find(self._problem, weight, bias), self._types
        assert found is not None
        values = np.hstack([found.descriptions, found.kernels.reshape(len(found.kernels), -1)])
        scales, biases = values[:, SCALE] * found.unit, found.biases[: self._count]
        values[:, ONE] = 1
        if scaling_type.kind != "f":
            scales, biases = -math.log2(found.unit), (biases / found.unit).astype(np.int64)
        table = np.zeros((self._count, self.entries, len(Tap._fields)), np.int64)
        endings = table[:, 0].view(scaling_type)[:, :: 8 // scaling_type.itemsize]
        endings[:, 0], endings[:, 1] = scales, biases

        for channels, starts, numbers, may_move, offsets, indices in self._recipes:
            weights = values[channels % len(values)][:, indices]
            if dtype.kind != "f":
                weights = weights.astype(np.int64)  # from which a negative one wraps round
            is_last = (weights == 0) & (may_move > 0)
            order = np.argsort(2 * numbers + is_last, 1, "stable")
            taps = np.zeros((*weights.shape, len(Tap._fields)), np.int64)
            taps[..., 0] = offsets[order]
            taps[:, starts, 0] = np.add.reduceat(~is_last, starts, 1, np.int64) - 1
            taps[..., 1:].view(dtype)[...] = np.take_along_axis(weights, order, 1)[..., None]
            table[channels, 1 : 1 + len(numbers)] = taps
        return table
