"""`python -m bench.gpu`: test on a real GPU, run compute-sanitizer, and time the workloads.

It needs the `cuda`, `test` and `bench` extras and PyTorch for CUDA. It uses CuPy and JAX if it
finds them.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import fastequi

_ROOT = Path(__file__).parents[1]
_PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
_SANITIZED = "tests/gpu/test_gpu_kernels.py", "-k", "order_of_summation or modes or types"
_SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
_ENVIRONMENT = {"FASTEQUI_TEST_GPU": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def _start(*command: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, cwd=_ROOT, env=os.environ | _ENVIRONMENT)


def _sanitize() -> dict[str, str]:
    program = shutil.which("compute-sanitizer")
    if program is None:
        return {"compute-sanitizer": "not run, since it is not on the PATH"}
    runs = {
        tool: _start(program, f"--tool={tool}", "--error-exitcode=1", *_PYTEST, *_SANITIZED)
        for tool in _SANITIZER_TOOLS
    }
    return {tool: _outcome(run) for tool, run in runs.items()}


def _outcome(process: subprocess.Popen[bytes]) -> str:
    return "FAILED" if process.wait() else "passed"


def table(benchmarks: list[dict[str, Any]]) -> str:
    """Markdown for the JSON of test_gpu.py."""
    seconds: dict[str, dict[str, float]] = defaultdict(dict)
    facts = {}
    for benchmark in benchmarks:
        info = benchmark["extra_info"]
        facts[info["case"]] = info
        time = benchmark["stats"]["median"] / info["calls"]
        seconds[info["case"]][info.get("engine", "fastequi")] = time
    bandwidth = facts["copy"]["bytes"] / seconds.pop("copy")["fastequi"]
    host = seconds.pop("host")["fastequi"]

    lines = ["| Workload | fastequi, us | Fastest peer, us | Ratio | TFLOP/s | Of a copy's rate |"]
    lines.append("|---" * 6 + "|")
    ratios = defaultdict(list)
    for name, times in seconds.items():
        ours = times.pop("fastequi", None)
        if ours and times:  # one that failed its check has no time
            peer, info = min(times, key=times.__getitem__), facts[name]
            ratios[info["group"]].append(times[peer] / ours)
            lines.append(
                f"| {name} | {ours * 1e6:.0f} | {times[peer] * 1e6:.0f} ({peer}) "
                f"| {times[peer] / ours:.2f} | {info['flops'] / ours / 1e12:.1f} "
                f"| {info['bytes'] / ours / bandwidth:.0%} |"
            )
    means = (f"{group} {statistics.geometric_mean(each):.2f}" for group, each in ratios.items())
    lines += ["", f"Geometric means: {', '.join(means)}."]
    lines.append(
        f"A copy moves {bandwidth / 1e9:.0f} GB/s. A layer call takes {host * 1e6:.1f} us."
    )
    return "\n".join(lines)


def main() -> None:
    try:
        print(fastequi.Conv2d([[1.0]], device="cuda").plan((1, 1), "f4"), flush=True)
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    outcomes = {"tests": _outcome(_start(*_PYTEST, "tests/gpu")), **_sanitize()}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "gpu.json"
        options = "--benchmark-quiet", f"--benchmark-json={results}"
        outcomes["benchmark"] = _outcome(_start(*_PYTEST, "bench/test_gpu.py", *options))
        if results.exists() and results.stat().st_size:
            print(table(json.loads(results.read_text())["benchmarks"]))
    for step, outcome in outcomes.items():
        print(f"{step}: {outcome}")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
