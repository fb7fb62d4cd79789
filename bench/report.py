"""`python -m bench.report FILE...`: turn pytest-benchmark's JSON into the docs' figures."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from .harness.figures import ROOT, TITLES, fill_in, save_chart, table
from .peers.engines import OURS, PEERS, RIVALS
from .problems.workloads import GROUPS, WORKLOADS, Workload

PAGES = "docs/speed.md", "README.md"


class Results:
    """The least median of each benchmark over all files."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.times: dict[str, dict[str, float]] = defaultdict(dict)
        self.starts: dict[str, float] = {}
        texts = (file.read_text() for file in files)
        runs = [json.loads(text) for text in texts if text]  # empty if everything was skipped
        self.machines = [run["machine_info"] for run in runs]
        for benchmark in (benchmark for run in runs for benchmark in run["benchmarks"]):
            parameters, median = benchmark["params"], benchmark["stats"]["median"]
            if "test_conv2d.py::" in benchmark["fullname"]:
                times, engine = self.times[parameters["workload"]], parameters["engine"]
                times[engine] = min(median, times.get(engine, math.inf))
            elif "test_startup.py::" in benchmark["fullname"]:
                self.starts[parameters["start"]] = median

    def ceiling(self, name: str) -> float:
        return max(machine["fastequi"]["ceilings"][name] for machine in self.machines)

    def speedup(self, engine: str, workload: str) -> float | None:
        times = self.times[workload]
        rivals = [times[peer] for peer in RIVALS[engine] if peer in times]
        return min(rivals) / times[engine] if rivals and engine in times else None

    def speedups(self, engine: str, workloads: Iterable[Workload]) -> list[float]:
        return list(filter(None, (self.speedup(engine, work.name) for work in workloads)))


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def _ratio(speedups: Sequence[float]) -> str:
    return f"{geometric_mean(speedups):.2f}" if speedups else ""


def _description(work: Workload) -> str:
    names = "stride", "dilation", "groups", "mode", "layout", "dtype"
    values = {name: getattr(work, name) for name in names}
    changed = (
        value if isinstance(value, str) else f"{name} {value}"
        for name, value in values.items()
        if value != getattr(Workload, name)
    )
    return ", ".join([*("x".join(map(str, shape)) for shape in (work.x, work.weight)), *changed])


def _machine(results: Results) -> str:
    machine = results.machines[0]
    setup = machine["fastequi"]
    peaks = (f"{results.ceiling(t) / 1e9:.0f} GFLOP/s in {t}" for t in ("float32", "float64"))
    rows = {
        "CPU": f"{machine['cpu'].get('brand_raw')} ({setup['chip']}), {setup['threads']} threads",
        "FMA peak": ", ".join(peaks),
        "Copying": f"{results.ceiling('copy') / 1e9:.0f} GB/s read plus written, over 256 MiB",
        "Versions": ", ".join([f"Python {machine['python_version']}", *setup["versions"]]),
    }
    return table(["Machine", ""], rows.items(), 2)


def _summary(results: Results) -> str:
    groups = GROUPS | {"**all**": list(WORKLOADS.values())}
    rows = (
        [name, *(_ratio(results.speedups(engine, group)) for engine in OURS)]
        for name, group in groups.items()
    )
    return table(["Group", *TITLES.values()], rows)


def _headline(results: Results) -> str:
    means = {e: _ratio(results.speedups(e, WORKLOADS.values())) for e in OURS}
    layer = results.speedups("layer", WORKLOADS.values())
    return (
        f"On {len(layer)} single layers with random kernels, a `Conv2d` runs at {means['layer']}x "
        f"the speed of the fastest peer on each (geometric mean; from {min(layer):.2f}x to "
        f"{max(layer):.1f}x), and at {means['inexact']}x with `exact=False`. `conv2d` runs at "
        f"{means['conv2d']}x the speed of the fastest peer that also takes its weights in "
        "every call."
    )


def _workloads(results: Results) -> str:
    def row(group: str, work: Workload) -> list[str]:
        peak = results.ceiling(work.out_dtype.name)
        seconds = results.times[work.name].get("layer")
        return [
            f"{group}/{work.name}",
            _description(work),
            *(_ratio(results.speedups(engine, [work])) for engine in OURS),
            f"{work.flops / seconds / peak:.0%}" if seconds else "",
        ]

    head = ["Workload", "x, weight, options", *TITLES.values(), "layer's share of peak"]
    return table(head, (row(name, work) for name, group in GROUPS.items() for work in group), 2)


def _times(results: Results) -> str:
    engines = [*OURS, *PEERS, "reference"]
    rows = ([n, *(_microseconds(results.times[n].get(e)) for e in engines)] for n in WORKLOADS)
    return table(["Workload", *(TITLES.get(engine, engine) for engine in engines)], rows)


def _startup(results: Results) -> str:
    rows = ([name, f"{seconds:.2f}"] for name, seconds in results.starts.items())
    return table(["A new process", "Seconds"], rows)


def _chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 9), layout="constrained")
    axes, row = figure.subplots(), 0
    for number, (name, group) in enumerate(GROUPS.items()):
        axes.axhspan(row - 0.5, row + len(group) - 0.5, color=("white", "0.95")[number % 2])
        axes.text(0.99, row, name, transform=axes.get_yaxis_transform(), ha="right", va="center")
        row += len(group)
    for engine, marker in zip(OURS, "+oD", strict=True):
        speedups = [results.speedup(engine, name) or math.nan for name in WORKLOADS]
        fill = "none" if engine == "inexact" else "full"
        label = TITLES[engine].strip("`")
        axes.plot(speedups, list(WORKLOADS), marker, fillstyle=fill, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="speed over the fastest peer's", ylim=(row - 0.5, -0.5))
    axes.set_xlim(min(axes.get_xlim()[0], 0.5), axes.get_xlim()[1] * 1.6)
    axes.grid(axis="x", color="0.85")
    figure.legend(loc="outside upper center", ncols=len(OURS), frameon=False)
    save_chart(figure, path)


def rewrite(files: Iterable[Path], root: Path = ROOT) -> None:
    results = Results(files)
    if not results.speedups("layer", WORKLOADS.values()):
        raise SystemExit('These results compare no layer with a peer: pip install ".[peers]"')
    figures = _headline, _machine, _summary, _workloads, _times, _startup
    texts = {figure.__name__[1:]: figure(results) for figure in figures}
    for page in PAGES:
        fill_in(page, texts, root)
    _chart(results, root / "docs/figures/speed.svg")
    print(texts["summary"])


if __name__ == "__main__":
    rewrite(map(Path, sys.argv[1:]))
