"""The sweep's convolutions, as subjects for trials.py."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import fastequi
from fastequi.api import calls
from fastequi.cpu.conv import algorithms, arrangements, direct, planner, taps
from fastequi.cpu.costs import PRICED_AS
from fastequi.cpu.engine import footprints
from fastequi.problem.arrays import Array

from ..problems import filters
from ..problems.convolutions import problems
from ..problems.workloads import WORKLOADS
from ..sweep import changed_fields
from .trials import Call, Feature, Outcome, outcomes

DEFAULT, INEXACT = "layer", "layer, `exact=False`"
_MODES = {  # whether each keeps its weights, and whether it is exact
    DEFAULT: (True, True),
    INEXACT: (True, False),
    "`conv2d`": (False, True),
    "`conv2d`, `exact=False`": (False, False),
}


def _is_direct(proposal: Any) -> bool:
    return isinstance(proposal, direct.DirectSum)


class Convolution:
    algorithms, modes = algorithms.ALGORITHMS, _MODES
    features: ClassVar = {
        "skipping zero padding": Feature(
            lambda p: _is_direct(p) and p.skips, taps, "may_skip_padding", lambda _: False
        ),
        "joining a pointwise layer's rows": Feature(
            lambda p: _is_direct(p) and p.problem is not p.asked,
            direct,
            "with_rows_joined",
            lambda problem: problem,
        ),
        "joining a few channels' pixels": Feature(
            lambda p: _is_direct(p) and p.joins_columns, arrangements, "MOST_JOINED_VECTORS", 0
        ),
        "prefetching x and out": Feature(
            lambda p: (
                any(footprints.is_cold(a, p.available) for a in (p.problem.x, p.problem.out))
                and not p.name.startswith("FFT")
            ),
            footprints,
            "is_cold",
            lambda *_: False,
        ),
        "prefetching weights": Feature(
            lambda p: getattr(p, "weight_bytes", 0) > planner.STREAMED_BYTES,
            planner,
            "STREAMED_BYTES",
            np.inf,
        ),
    }

    def __init__(self, seed: int | None, work: Any) -> None:
        self.work, self.name = work, f"{seed} {changed_fields(work)}"

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.work.options)

    @functools.cached_property
    def arrays(self) -> tuple[Array, tuple[Array, ...], Array]:
        work = self.work
        x, weight, bias = work.arrays()
        if weight.ndim == 2 and sum(work.x) % 2:  # half the filters have rank 1, as many real ones
            weight = np.outer(weight[:, 0], weight[0])
        out = np.empty(work.from_nchw(np.broadcast_to(0, work.out)).shape, work.out_dtype)
        return x, (weight,) if bias is None else (weight, bias), out

    def call(self, mode: str) -> Call:
        (x, weights, out), (keeps_weights, exact) = self.arrays, _MODES[mode]
        options = self.options | {"exact": exact}
        if keeps_weights:
            layer = fastequi.Conv2d(*weights, **options)
            layer(x, out)
            return functools.partial(layer, x, out)
        # `conv2d` keeps one plan for a problem, so each algorithm's is taken out and run alone.
        calls.PLANS.clear()
        fastequi.conv2d(x, *weights, out=out, **options)
        return functools.partial(calls.PLANS.popitem()[1].run, (out, x, *weights))


class StructuredFilter(Convolution):
    @functools.cached_property
    def arrays(self) -> tuple[Array, tuple[Array, ...], Array]:
        x, stride = self.work.image(), self.work.stride
        return x, (self.work.kernel(),), x[::stride, ::stride].astype(self.work.result_type)


def parser(description: str | None, seeds: list[int], count: int) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--seeds", type=int, nargs="+", default=seeds)
    arguments.add_argument(
        "--count", type=int, default=count, help="for each seed, and a quarter as many filters"
    )
    arguments.add_argument("--resume", action="store_true", help="keep the times in the file")
    return arguments


def measured(args: argparse.Namespace, is_for_fit: bool) -> list[Outcome]:
    """The outcomes of the problems that `parser`'s arguments name. A fit adds the workloads."""
    drawn = (
        Convolution(seed, work)
        for seed in args.seeds
        for work in itertools.islice(problems(seed), args.count)
    )
    structured = (
        StructuredFilter(seed, work)
        for seed in args.seeds
        for work in itertools.islice(filters.problems(seed), args.count // 4)
    )
    named = (Convolution(None, work) for work in WORKLOADS.values() if is_for_fit)
    path = Path(f"{'costs' if is_for_fit else 'regret'}-{PRICED_AS}.json")
    return outcomes(itertools.chain(named, drawn, structured), path, args.resume, is_for_fit)
