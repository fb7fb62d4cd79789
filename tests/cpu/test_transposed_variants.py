"""Each algorithm for the phases of a transposed convolution: it is chosen, and has their bits."""

import numpy as np
import pytest
from support import assert_same, noise

from fastequi import Conv2d
from fastequi.cpu.transposed import phases
from fastequi.cpu.transposed.apart import PhasesApart
from fastequi.cpu.transposed.buffered import BufferedPhases
from fastequi.cpu.transposed.depthwise import DepthwisePhases

CASES = {  # y, the weight and the options
    DepthwisePhases: ((1, 16, 60, 70), (16, 1, 4, 4), {"stride": 2, "padding": 1, "groups": 16}),
    BufferedPhases: ((1, 200, 8, 9), (200, 3, 16, 16), {"stride": 16}),
    PhasesApart: ((1, 50, 60, 32), (32, 32, 2, 2), {"stride": 2, "layout": "NHWC"}),
}


@pytest.mark.parametrize("algorithm", phases.ALGORITHMS)
def test_it_wins_its_own_kind_of_problem(monkeypatch, rng, algorithm):
    y_shape, weight_shape, options = CASES[algorithm]
    y, weight, launches, used = (
        noise(rng, y_shape),
        noise(rng, weight_shape),
        algorithm.launches,
        [],
    )
    monkeypatch.setattr(algorithm, "launches", lambda self: used.append(self) or launches(self))
    chosen = Conv2d(weight, **options).adjoint(y)
    assert used
    monkeypatch.setattr(phases, "ALGORITHMS", [PhasesApart])
    assert_same(chosen, Conv2d(weight, **options).adjoint(y))


def test_phases_run_in_lockstep(monkeypatch):
    monkeypatch.setattr(phases, "ALGORITHMS", [PhasesApart])
    layer = Conv2d(np.ones((8, 8, 3, 3)), stride=3)
    layer.adjoint(np.ones((8, 9, 9)))
    (executable,) = layer._adjoint_weights.plans.values()
    (launch,) = executable.launches
    assert len(launch.operands) == 9 * 3  # y, packed weights and the result, for each phase
