"""`python -m bench.scaling`: how a layer's time follows threads and pixels, for docs/speed.md."""

import dataclasses
import math

import fastequi

from .harness import figures, timing
from .harness.measure import seconds
from .peers import engines
from .problems.workloads import WORKLOADS, Workload

_NAMES = "vgg3", "unet", "down", "style", "mobile_s2", "hd7", "psf15", "psf63", "res2_f64"
_MANY_CORES = 64
_OUT_OF_CACHE_BYTES = 2**26


def _seconds(work: Workload, thread_counts: list[int]) -> list[float]:
    call, best = engines.checked_call("layer", work), [math.inf] * len(thread_counts)
    for _ in range(5):
        for i, count in enumerate(thread_counts):
            fastequi.set_num_threads(count)
            best[i] = min(best[i], seconds(call))
    return best


def _shares(work: Workload) -> list[str]:
    """The plan's threads and tasks for one image on many cores."""
    fastequi.set_num_threads(_MANY_CORES)
    x, weight, _ = dataclasses.replace(work, x=(1, *work.x[1:])).arrays()
    plan = fastequi.Conv2d(weight, **work.options).plan(x.shape, x.dtype)
    return [word.strip(",") for word in str(plan).splitlines()[4].split()[1::2]]


def _growth(work: Workload, threads: int) -> float:
    """The time for ten times the rows, from a size that is already out of cache."""
    rows = work.x[2] * math.ceil(_OUT_OF_CACHE_BYTES / work.traffic)
    small, large = (
        dataclasses.replace(work, x=(*work.x[:2], n * rows, work.x[3])) for n in (1, 10)
    )
    return _seconds(large, [threads])[0] / _seconds(small, [threads])[0]


def main() -> None:
    timing.keep_freed_memory()
    threads, rows = fastequi.get_num_threads(), []
    for work in (WORKLOADS[name] for name in _NAMES):
        one, two = _seconds(work, [1, 2])
        rows.append(
            [work.name, f"{one / two:.2f}", f"{_growth(work, threads):.1f}", *_shares(work)]
        )
    head = ["Workload", "2 threads over 1", "10x the pixels", "Threads of 64", "Tasks"]
    figures.fill_in("docs/speed.md", {"scaling": figures.table(head, rows)})
    print(figures.table(head, rows))


if __name__ == "__main__":
    main()
