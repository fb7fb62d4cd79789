"""Each algorithm, and each optional part of one, is chosen for the problems that it exists for.

The cases are far from ties, so that they hold under every row of prices.
"""

import dataclasses

import numpy as np
import pytest

from fastequi.cpu.conv.algorithms import ALGORITHMS
from fastequi.cpu.convolution import proposals
from fastequi.kernels.rules.structure import SEPARABLE
from fastequi.problem.arrays import Spec
from fastequi.problem.convolution import describe
from fastequi.problem.options import parse_options
from fastequi.problem.structure import Structure


def choice(x, weight, dtype="f4", structure=None, reuses_weights=True, **options):
    x, weight = Spec(x, np.dtype(dtype)), Spec(weight, np.dtype("f4"))
    problem = describe(x, weight, None, parse_options(**options), None)
    problem = dataclasses.replace(problem, structure=structure, reuses_weights=reuses_weights)
    return proposals(problem, 2)


def details(*arguments, **options):
    return choice(*arguments, **options).best.schedule().work.details


LAST, INEXACT = {"layout": "NHWC"}, {"exact": False}
SEPARABLE_KERNEL = {"structure": Structure(bytes([SEPARABLE]), is_binding=False, is_shared=True)}
CASES = {
    "ChannelVectors": ((8, 128, 7, 7), (128, 128, 3, 3), {"padding_mode": "circular"}),
    "ChannelVectorsInPlace": ((1, 28, 28, 144), (16, 144, 1, 1), LAST),
    "DepthwiseVectors": ((8, 5, 5, 256), (3, 3), {"stride": 2, "padding_mode": "reflect", **LAST}),
    "DepthwiseVectorsInPlace": ((1, 28, 28, 240), (3, 3), {"stride": 2, **LAST}),
    "PixelVectors": ((1, 128, 56, 56), (128, 4, 3, 3), {"groups": 32}),
    "PlaneColumns": ((1, 1, 512, 512), (15, 15), {}),
    "InterleavedColumns": ((1, 512, 512, 3), (5, 5), {"dtype": "u1", **LAST}),
    "PlaneColumnsInPlace": ((1, 1, 256, 512), (3, 3), {}),
    "InterleavedColumnsInPlace": ((1, 56, 56, 32), (3, 3), {"padding_mode": "reflect", **LAST}),
    "ClippedWindows": ((1, 256, 7, 7), (256, 1, 31, 31), {"groups": 256, "padding": "same"}),
    "LargeWinograd": ((1, 64, 56, 56), (64, 64, 3, 3), {"padding": 1, **INEXACT}),
    "SmallWinograd": ((32, 128, 6, 6), (128, 128, 3, 3), {"padding_mode": "circular", **INEXACT}),
    "Fourier": ((1, 1, 512, 512), (45, 45), {}),
    "PlanePasses": ((1, 1, 512, 512), (13, 13), SEPARABLE_KERNEL),
    "InterleavedPasses": ((1, 512, 512, 3), (13, 13), SEPARABLE_KERNEL | LAST),
}


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: algorithm.__name__)
def test_it_is_chosen(algorithm):
    x, weight, options = CASES[algorithm.__name__]
    assert type(choice(x, weight, **options).best) is algorithm


def test_transforming_the_weights_counts_in_a_call_that_takes_them():
    x, weight, options = (1, 512, 8, 8), (512, 512, 3, 3), {"padding_mode": "circular", **INEXACT}
    kept, taken = (choice(x, weight, reuses_weights=r, **options).proposals for r in (True, False))
    kept, taken = ({p.name: p.cycles for p in found} for found in (kept, taken))
    winograd, direct = "Winograd F(4x4, 3x3)", "direct sum across output channels"
    assert taken[winograd] - kept[winograd] > 2 * (taken[direct] - kept[direct]) > 0


def test_zero_padding_is_skipped():
    x, weight = (1, 128, 33, 33), (128, 128, 3, 3)
    assert details(x, weight, "f2", padding=6, dilation=6).region_count == 1 + 3 * 3
    assert details(x, weight, "f2", padding_mode="reflect", dilation=6).region_count == 1


def test_a_pointwise_layers_rows_are_joined():
    assert details((1, 64, 5, 5), (4, 64, 1, 1)).grid.whole[3:] == (1, 25)


def test_the_pixels_of_a_few_channels_are_joined():
    assert details((1, 512, 512, 3), (5, 5), "u1", **LAST).siting.joins_columns


def test_only_large_arrays_are_prefetched():
    small, large = (details((1, 1, side, side), (15, 15)).ahead for side in (100, 2000))
    assert not small.streams and large.streams


@pytest.mark.parametrize("exact", [True, False])
def test_only_large_weights_are_prefetched(exact):
    small, large = (details((4, c, 16, 16), (c, c, 3, 3), exact=exact) for c in (32, 512))
    assert not small.weights_ahead and large.weights_ahead


def test_an_algorithm_says_why_it_cannot_take_a_size():
    found = choice((1, 64, 2000, 2000), (64, 1, 31, 31), groups=64).proposals
    assert [p.unfit for p in found if p.cycles == np.inf] == ["the map is too large"]


def test_dilated_rows_are_read_in_place_with_channels_last():
    best = choice((1, 96, 96, 64), (3, 3), dilation=2, padding=2, **LAST).best
    assert type(best).__name__ == "InterleavedColumnsInPlace"
