"""`python -m bench.costs`: fit the prices of fastequi/cpu/costs.py to this machine.

The variables in bench/avx2.py make it fit AVX2's on a chip that has AVX-512.
"""

import dataclasses
import re
from pathlib import Path

import numpy as np

from fastequi.cpu import costs
from fastequi.problem.arrays import Array

from .harness import figures, subjects
from .harness.trials import Outcome

_PYTHON = 5000  # a first guess at the cycles around a job, which no planner counts
_COMMON = 0.8  # an error that all of a problem's trials share changes no choice, and counts less
_OUTLIER = 0.1  # errors beyond this count by their size, not its square
_INERTIA = 0.1  # holds a price that the times say little about near its present value


def fit(outcomes: list[Outcome], present: dict[str, float]) -> tuple[Array, Array, float]:
    """The prices, each one's share of the time, and the median relative error.

    Gauss-Newton steps on logarithms keep prices positive, and make errors relative.
    """
    rows = [
        (number, trial.seconds, min(t.seconds for t in outcome.trials.values()), trial.counts)
        for number, outcome in enumerate(outcomes)
        for trial in outcome.trials.values()
        if trial.counts
    ]
    problem, seconds, least = (np.array([row[i] for row in rows]) for i in range(3))
    counts = np.array([[*(row[3].get(kind, 0) for kind in present), 1] for row in rows], float)
    weights = least / seconds  # close rivals matter most

    def within_problems(values: Array) -> Array:
        totals = np.zeros((len(outcomes), values.shape[1]))
        np.add.at(totals, problem, weights[:, None] * values)
        return values - _COMMON * totals[problem] / np.bincount(problem, weights)[problem, None]

    start = logs = np.log([*present.values(), _PYTHON])
    for _ in range(100):
        parts = counts * np.exp(logs)
        cycles = parts.sum(1, keepdims=True)
        errors = within_problems(np.log(cycles / costs.CLOCK / seconds[:, None]))[:, 0]
        scales = weights / np.sqrt(np.maximum(1, abs(errors) / _OUTLIER))
        slopes = [within_problems(parts / cycles) * scales[:, None], _INERTIA * np.eye(len(logs))]
        targets = np.concatenate([-errors * scales, _INERTIA * (start - logs)])
        logs = logs + np.linalg.lstsq(np.vstack(slopes), targets, None)[0].clip(-0.3, 0.3)
    return np.exp(logs[:-1]), (parts / cycles).mean(0)[:-1], float(np.median(abs(errors)))


def rewritten(source: str, prices: dict[str, float]) -> str:
    for kind, price in prices.items():
        pattern = rf"( {kind}: float = _price\([^)]*{costs.PRICED_AS}=)[\d.]+"
        source = re.sub(pattern, rf"\g<1>{float(f'{price:.2g}'):g}", source)
    return source


def main() -> None:
    parser = subjects.parser(__doc__, seeds=[10, 11], count=300)
    parser.add_argument("--write", action="store_true", help="rewrite the prices in costs.py")
    args, present = parser.parse_args(), dataclasses.asdict(costs.PRICES)
    prices, shares, error = fit(subjects.measured(args, is_for_fit=True), present)
    rows = (
        [kind, f"{present[kind]:g}", f"{price:.3g}", f"{share:.1%}"]
        for kind, price, share in zip(present, prices, shares, strict=True)
    )
    print(figures.table([costs.PRICED_AS, "Present", "Fitted", "Share of time"], rows))
    print(f"\nThe median error among a problem's algorithms is {error:.1%}.")
    if args.write:
        path = Path(costs.__file__)
        path.write_text(rewritten(path.read_text(), dict(zip(present, prices, strict=True))))


if __name__ == "__main__":
    main()
