"""`python -m bench.gradients`: each gradient beside the forward call, for docs/gradients.md."""

import dataclasses

from .harness import figures, timing
from .harness.measure import best_in_turns
from .peers import engines
from .problems.workloads import WORKLOADS, Workload
from .sweep.gradients import SUITE

_NAMES = (
    "res2", "res5_n8", "stem", "down", "pointwise", "mobile", "mobile_s2", "convnext", "pde",
    "style", "hd3", "hd7", "rgb5", "tiny", "psf63",
)  # fmt: skip
_OTHERS = (
    dataclasses.replace(WORKLOADS["mobile"], name='mobile, `"reflect"`', mode="reflect"),
    Workload("2x2, stride 2, 64 to 128", (1, 64, 128, 128), (128, 64, 2, 2), 2, padding=0),
    Workload("4x4, stride 2, 3 to 64", (8, 3, 64, 64), (64, 3, 4, 4), 2, padding=1),
    Workload("16x16 patches, 3 to 768", (1, 3, 224, 224), (768, 3, 16, 16), 16, padding=0),
)


def _row(work: Workload) -> list[str]:
    calls = [engines.checked_call("conv2d", work), *(SUITE.call(e, work) for e in SUITE.rivals)]
    forward, *others = best_in_turns(calls, 4)
    return [work.name, f"{forward * 1e6:,.1f}", *(f"{other / forward:.2f}" for other in others)]


def main() -> None:
    timing.keep_freed_memory()
    head = ["Workload", "`conv2d`, us", *SUITE.titles.values()]
    table = figures.table(head, map(_row, [*(WORKLOADS[name] for name in _NAMES), *_OTHERS]))
    figures.fill_in("docs/gradients.md", {"workloads": table})
    print(table)


if __name__ == "__main__":
    main()
