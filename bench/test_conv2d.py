"""Every engine on every workload. Choose with `-k`, such as `-k "res2 or hd3"`."""

import pytest

from .peers.engines import ENGINES, Unsupported, checked_call
from .problems.workloads import WORKLOADS


@pytest.mark.benchmark(max_time=0.15, min_time=2e-4, min_rounds=3)
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("engine", ENGINES)
def test_workload(benchmark, engine, workload):
    try:
        call = checked_call(engine, WORKLOADS[workload])
    except (Unsupported, ImportError) as reason:
        pytest.skip(str(reason))
    benchmark.group = workload
    benchmark(call)
