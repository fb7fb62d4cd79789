"""`python -m bench.gpu`: on a real GPU, time the workloads, test, and run compute-sanitizer.

It needs the `cuda`, `test` and `bench` extras and PyTorch for CUDA. It uses CuPy and JAX if it
finds them. It ends within 8 minutes, since each step is stopped when its time is up.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

Command = Sequence[str]

# The second, from the start, by which each step has ended. Time that one leaves goes to the next.
ENDS = {"GPU": 45, "timings": 220, "tests": 380, "compute-sanitizer": 470}
NOTICE_SECONDS = 15  # before its end a step starts no more tests, so that it can still report

_ROOT = Path(__file__).parents[2]
_PYTEST = sys.executable, "-m", "pytest", "-q", "-ra", "-pno:cacheprovider", "-pbench.gpu.deadline"
_PROBE = (
    "from fastequi.commands import info; from fastequi.cuda import missing; "
    "info.run(); raise SystemExit(missing())"
)
_FIRST_TESTS = "test_hardware.py", "test_calls.py", "test_gpu_kernels.py"
_SANITIZED = "tests/gpu/test_gpu_kernels.py", "-k", "order_of_summation or modes or types"
# Libraries probe the driver with calls that are meant to fail.
_SANITIZER_OPTIONS = "--error-exitcode=1", "--report-api-errors=no"
_ENVIRONMENT = {
    "FASTEQUI_TEST_GPU": "1",
    "PYTHONUNBUFFERED": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def steps() -> dict[str, dict[str, Command]]:
    """The commands of each step, which run side by side."""
    others = sorted(path.name for path in (_ROOT / "tests/gpu").glob("test_*.py"))
    tests = [f"tests/gpu/{name}" for name in dict.fromkeys([*_FIRST_TESTS, *others])]
    sanitizer = shutil.which("compute-sanitizer")
    return {
        "GPU": {"GPU": (sys.executable, "-c", _PROBE)},
        "timings": {"timings": (*_PYTEST, "-s", "--benchmark-quiet", "bench/gpu/test_gpu.py")},
        "tests": {"tests": (*_PYTEST, *tests)},
        "compute-sanitizer": {
            tool: (sanitizer, f"--tool={tool}", *_SANITIZER_OPTIONS, *_PYTEST, *_SANITIZED)
            for tool in ("memcheck", "racecheck", "synccheck")
            if sanitizer
        },
    }


def run(commands: dict[str, Command], end: float) -> dict[str, str]:
    """How each command fared. None is left running at `end`, a time of `time.monotonic`."""
    deadline = end - NOTICE_SECONDS
    environment = os.environ | _ENVIRONMENT | {"FASTEQUI_DEADLINE": str(deadline)}
    processes = {
        name: subprocess.Popen(command, cwd=_ROOT, env=environment, start_new_session=True)
        for name, command in commands.items()
    }
    try:
        return {name: _outcome(process, deadline, end) for name, process in processes.items()}
    finally:
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _outcome(process: subprocess.Popen[bytes], deadline: float, end: float) -> str:
    try:
        if process.wait(end - time.monotonic()):
            return "FAILED"
    except subprocess.TimeoutExpired:
        return "KILLED at the end of its time"
    return "passed" if time.monotonic() < deadline else "passed as far as its time allowed"


def main() -> None:
    start, outcomes = time.monotonic(), {}
    for step, commands in steps().items():
        print(f"\n== {step} (at {time.monotonic() - start:.0f} s)", flush=True)
        outcomes |= run(commands, start + ENDS[step]) or {step: "not on the PATH"}
        if outcomes["GPU"] == "FAILED":
            break
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith(("FAILED", "KILLED")) for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
