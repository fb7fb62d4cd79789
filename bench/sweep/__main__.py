"""Time a suite's random problems beside the fastest peer, and list the worst.

    python -m bench.sweep --suite convolution --seed 1

Each engine runs in a process of its own. Times are kept in a JSON file, so `--engines layer` times
one engine again, `--only` some of the problems, and `--engines` alone only reports.
"""

import argparse
import itertools
import json
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .. import sweep
from ..harness import figures
from ..harness.measure import best_times
from . import Problem, Suite, Times


class _Row(NamedTuple):
    ratio: float  # the fastest peer's time over ours
    seconds: float
    peer: str
    problem: Problem


def _rows(suite: Suite, times: Times, engine: str, problems: list[Problem]) -> list[_Row]:
    """The problems that both the engine and a peer ran, the worst first."""
    rows = []
    for problem in problems:
        own = times.get(engine, {}).get(problem.name)
        rivals = [(times.get(peer, {}).get(problem.name), peer) for peer in suite.rivals[engine]]
        if own and (fastest := min((rival for rival in rivals if rival[0]), default=None)):
            rows.append(_Row(fastest[0] / own, own, fastest[1], problem))
    return sorted(rows, key=lambda row: row.ratio)


def _mean(rows: list[_Row]) -> str:
    return f"{statistics.geometric_mean(row.ratio for row in rows):.2f}" if rows else ""


def _overview(results: dict[str, list[_Row]]) -> str:
    def line(title: str, rows: list[_Row]) -> list[str]:
        share = statistics.fmean(row.ratio >= 0.95 for row in rows)
        return [title, str(len(rows)), _mean(rows), f"{share:.1%}", f"{rows[0].ratio:.2f}"]

    head = ["", "Problems with a peer", "Geometric mean", "At 0.95 or more", "Least"]
    return figures.table(head, itertools.starmap(line, results.items()))


def _by_family(results: dict[str, list[_Row]], family: Callable[[Problem], str]) -> str:
    def line(name: str) -> list[str]:
        members = ([r for r in rows if family(r.problem) == name] for rows in results.values())
        return [name, *map(_mean, members)]

    names = sorted({family(row.problem) for rows in results.values() for row in rows})
    return figures.table(["Geometric mean", *results], map(line, names))


def _worst(title: str, rows: list[_Row], ceilings: dict[str, float]) -> str:
    def line(row: _Row) -> list[str]:
        share = ceilings.get(row.problem.name, math.nan) / row.seconds
        numbers = f"{row.ratio:.2f}", f"{row.seconds * 1e6:,.1f}", f"{share:.0%}"
        return [sweep.changed_fields(row.problem), row.peer, *numbers][: len(head)]

    head = [f"Worst for {title}", "Peer", "Ratio", "us", *["Share of ceiling"] * bool(ceilings)]
    return figures.table(head, map(line, rows), 2)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=sweep.NAMES, default="convolution")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="how many problems to draw")
    parser.add_argument("--rounds", type=int, default=2, help="the best round counts")
    parser.add_argument("--worst", type=int, default=15, help="how many problems to list")
    parser.add_argument("--engines", nargs="*", help="which engines to time; all by default")
    parser.add_argument("--only", default="", help="time the problems that this pattern finds")
    parser.add_argument("--write", action="store_true", help="rewrite the docs' figures")
    args = parser.parse_args()
    known = sweep.load(args.suite).engines
    if not set(args.engines or ()) <= set(known):
        parser.error(f"the suite's engines are {', '.join(known)}")
    args.engines = known if args.engines is None else args.engines
    return args


def main() -> None:
    args = _arguments()
    suite = sweep.load(args.suite)
    problems = list(itertools.islice(suite.problems(args.seed), args.count or suite.count))
    prefix = "sweep" if args.suite == "convolution" else f"sweep-{args.suite}"
    path = Path(f"{prefix}-{args.seed}-{len(problems)}.json")
    times: Times = json.loads(path.read_text()) if path.exists() else {}
    chosen = [p for p in problems if re.search(args.only, sweep.changed_fields(p))]
    for engine, new in best_times(args.engines, chosen, args.rounds, args.suite).items():
        times[engine] = times.get(engine, {}) | new
    path.write_text(json.dumps(times))

    titles = {engine: suite.titles.get(engine, engine) for engine in suite.rivals}
    results = {titles[e]: rows for e in titles if (rows := _rows(suite, times, e, problems))}
    tables = [f"Seed {args.seed}, {len(problems)} problems.", _overview(results)]
    if suite.family:
        tables.append(_by_family(results, suite.family))
    worst = {t: _worst(t, r[: args.worst], times.get("ceiling", {})) for t, r in results.items()}
    print(*tables, *worst.values(), sep="\n\n")
    if args.write:
        tables += [worst[titles[engine]] for engine in suite.listed or titles]
        figures.fill_in(suite.page, {suite.figure: "\n\n".join(tables)})


if __name__ == "__main__":
    main()
