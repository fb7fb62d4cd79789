"""`python -m bench.regret`: how near the chosen algorithm is to the best, and what each one buys.

The variables in bench/avx2.py make it measure AVX2 on a chip that has AVX-512.
"""

import collections
from statistics import fmean, geometric_mean

from fastequi.cpu.costs import PRICED_AS

from .harness import figures, subjects
from .harness.trials import Outcome

_NEAR = 1.1


def _best(outcome: Outcome, names: list[str]) -> str:
    return min(names, key=lambda name: outcome.trials[name].seconds)


def _ratio(outcome: Outcome, name: str, other: str) -> float:
    return outcome.trials[name].seconds / outcome.trials[other].seconds


def _regret(outcome: Outcome, mode: str) -> float:
    names = outcome.choices[mode]
    return _ratio(outcome, names[0], _best(outcome, names))


def _overview(outcomes: list[Outcome]) -> str:
    rows = {f"{m}, over the best": [_regret(o, m) for o in outcomes] for m in outcomes[0].choices}
    rows["`exact=False`, over the default"] = [
        _ratio(o, o.choices[subjects.INEXACT][0], o.choices[subjects.DEFAULT][0]) for o in outcomes
    ]
    lines = (
        [title, f"{fmean(r <= _NEAR for r in ratios):.1%}"]
        + [f"{ratio:.2f}" for ratio in (geometric_mean(ratios), max(ratios))]
        for title, ratios in rows.items()
    )
    return figures.table(["Time of the choice", "At most 1.1", "Geometric mean", "Most"], lines)


def _variants(outcomes: list[Outcome]) -> str:
    """What the problems that choose a variant would lose with the best of the others."""
    losses: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for outcome in outcomes:
        for mode in (subjects.DEFAULT, subjects.INEXACT):
            chosen, *others = outcome.choices[mode]
            if others:
                loss = _ratio(outcome, _best(outcome, others), chosen)
                losses[f"`{outcome.trials[chosen].algorithm}`"].setdefault(outcome.name, loss)
        for feature, (chosen, rival) in outcome.without.items():
            losses[feature][outcome.name] = _ratio(outcome, rival, chosen)
    lines = (
        [variant, str(len(loss)), str(sum(ratio > _NEAR for ratio in loss.values()))]
        + [f"{ratio:.2f}" for ratio in (geometric_mean(loss.values()), max(loss.values()))]
        for variant, loss in sorted(losses.items())
    )
    return figures.table(["Without", "Problems", "Lose over 10%", "Geometric mean", "Most"], lines)


def _worst(outcomes: list[Outcome], count: int) -> str:
    def line(outcome: Outcome) -> list[str]:
        mode = max(outcome.choices, key=lambda mode: _regret(outcome, mode))
        names = outcome.choices[mode]
        chosen, best = (outcome.trials[name] for name in (names[0], _best(outcome, names)))
        numbers = f"{_regret(outcome, mode):.2f}", f"{chosen.seconds * 1e6:,.1f}"
        return [outcome.name, mode, chosen.algorithm, best.algorithm, *numbers]

    lines = sorted(map(line, outcomes), key=lambda line: -float(line[4]))
    return figures.table(["Problem", "Call", "Chosen", "Best", "Ratio", "us"], lines[:count], 4)


def main() -> None:
    parser = subjects.parser(__doc__, seeds=[22], count=600)
    parser.add_argument("--worst", type=int, default=15, help="how many problems to list")
    parser.add_argument("--write", action="store_true", help="rewrite the docs' figures")
    args = parser.parse_args()
    outcomes = subjects.measured(args, is_for_fit=False)
    heading = f"Seed {', '.join(map(str, args.seeds))}, {len(outcomes)} problems."
    text = "\n\n".join([heading, _overview(outcomes), _variants(outcomes)])
    print(text, _worst(outcomes, args.worst), sep="\n\n")
    if args.write:
        figures.fill_in("docs/algorithms.md", {f"regret-{PRICED_AS}": text})


if __name__ == "__main__":
    main()
