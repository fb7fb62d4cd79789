"""`python -m bench.avx2`: the workloads with every library held to AVX2."""

import os
from statistics import geometric_mean

from .harness import figures
from .harness.measure import best_times
from .peers import engines
from .problems.workloads import GROUPS, WORKLOADS, Workload

_AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # PyTorch and OpenVINO
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
}
_PEERS = [name for name in engines.PEERS if name != "onnxruntime"]  # which has no such switch


def main() -> None:
    os.environ.update(_AVX2_ONLY)  # each engine runs in a new process
    times = best_times(["layer", "inexact", *_PEERS], list(WORKLOADS.values()))

    def speedups(engine: str, works: list[Workload]) -> list[float]:
        peers = [min(times[p][w.name] for p in _PEERS if w.name in times[p]) for w in works]
        return [peer / times[engine][work.name] for peer, work in zip(peers, works, strict=True)]

    def row(name: str, works: list[Workload]) -> list[str]:
        layer, inexact = speedups("layer", works), speedups("inexact", works)
        return [
            name,
            *(f"{r:.2f}" for r in (geometric_mean(layer), min(layer), geometric_mean(inexact))),
        ]

    groups = GROUPS | {"**all**": list(WORKLOADS.values())}
    text = figures.table(
        ["Group", "layer", "Its worst", "`exact=False`"], map(row, groups, groups.values())
    )
    print(text)


if __name__ == "__main__":
    main()
