"""`python -m bench`: time everything in docs/speed.md, and rewrite its figures."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from . import report
from .peers.engines import OURS, PEERS

_BENCH = Path(__file__).parent
_RESULTS = _BENCH.parent / ".benchmarks" / "speed"


def _measure(name: str, file: str, selection: str = "") -> None:
    """In a process of its own, so that no other library's threads compete."""
    print(f"{name}: ", end="", flush=True)
    options = "-qx", "--benchmark-quiet", f"--benchmark-json={_RESULTS / name}.json"
    command = [sys.executable, "-m", "pytest", str(_BENCH / file), "-k", selection, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    print(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each engine gets")
    rounds = parser.parse_args().rounds
    shutil.rmtree(_RESULTS, ignore_errors=True)
    _RESULTS.mkdir(parents=True)
    for turn in range(1, rounds + 1):
        for engine in [*OURS, *PEERS, *["reference"] * (turn == 1)]:
            _measure(f"{engine}-{turn}", "test_conv2d.py", f"[{engine}-")
    _measure("startup", "test_startup.py")
    report.rewrite(sorted(_RESULTS.glob("*.json")))


if __name__ == "__main__":
    main()
