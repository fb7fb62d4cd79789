"""Ctrl-C, and any other signal whose handler raises, in calls that would take many seconds."""

import contextlib
import gc
import signal
import time

import numpy as np
import pytest
from support import assert_same, noise, run_python

import fastequi
from fastequi import Conv2d
from fastequi.cpu.engine import jobs, threads
from fastequi.cpu.engine.blocking import Blocking
from fastequi.kernels.cpu.engine.interrupts import checkpoint
from fastequi.kernels.cpu.engine.launch import Place, task_routine
from fastequi.kernels.cpu.engine.memory import take_ticket
from fastequi.kernels.cpu.engine.records import Tables, load_record
from fastequi.kernels.ir.trace import loop, loop_while, when

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")


@pytest.fixture(params=["alone", "default", "pool"])
def each_launcher(request, monkeypatch):
    fastequi.set_num_threads(1 if request.param == "alone" else 2)
    if request.param == "pool":
        monkeypatch.setattr(threads, "layer", lambda: "pool")


@contextlib.contextmanager
def ticking(handler):
    before = signal.signal(signal.SIGALRM, lambda _, frame: handler(frame))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    gc.disable()  # whose pauses are not ours
    try:
        yield
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupt(call):
    """Stop `call` once it has spent some time in machine code, which must never go deaf for long.

    The clock is this thread's own, so a busy machine does not count.
    """
    times, places = [time.thread_time()], []

    def handler(frame):
        times.append(time.thread_time())
        places.append((frame, frame.f_lasti))
        if places[-2:-1] == places[-1:] and times[-1] - times[-2] > 0.005:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ticking(handler):
        call()
    assert np.diff([*times, time.thread_time()]).max() < 0.5


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def ramp(side):
    return np.add.outer(np.arange(side), np.arange(side) / 7)


def defeating(side):
    """A kernel whose outputs the FFT leaves to the direct sum."""
    return np.tri(side) + np.diag([1e200] + [0] * (side - 1))


LONG_CALLS = {
    "channels": lambda: fastequi.conv2d(
        np.broadcast_to(ones(1), (64, 4096, 64, 64)), ones(64, 4096, 3, 3)
    ),
    "large kernel": lambda: fastequi.conv2d(
        np.broadcast_to(ones(1), (40_000, 1, 900, 900)), np.tri(301), stride=150
    ),
    "passes": lambda: fastequi.conv2d(
        np.broadcast_to(ones(1), (40_000, 9000)),
        np.outer(np.arange(5000), [1, 2, 3]),
        stride=(1, 9),
    ),
    "FFT": lambda: fastequi.conv2d(ramp(1500), defeating(701)),
    "transposed": lambda: fastequi.conv_transpose2d(
        ramp(1000)[None, None], defeating(501)[None, None], stride=2
    ),
    "weight's gradient": lambda: fastequi.conv2d_weight_grad(
        ones(1, 1, 1500, 1500, dtype="f8"), (1, 1, 501, 501), ones(1, 1, 1000, 1000, dtype="f8")
    ),
    "pooling": lambda: fastequi.avg_pool2d(ones(1, 2_000_000, dtype="c8"), (1, 100_000), 1),
    "tall windows": lambda: fastequi.max_pool2d(ones(60_000, 256), (30_000, 1), 1),
    "one plane": lambda: fastequi.global_max_pool2d(np.broadcast_to(ones(4096), (10**7, 4096))),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_long_calls_stop(name):
    interrupt(LONG_CALLS[name])


def test_nothing_is_written_afterwards_and_later_calls_work(each_launcher, rng):
    layer, small = Conv2d(defeating(201)), noise(rng, (210, 210), "f8")
    expected, x = layer(small), ramp(2200)
    plan, out = layer.plan(x.shape, x.dtype), np.full((2000, 2000), np.nan)
    interrupt(lambda: plan(x, out))
    seen = out.copy()
    assert_same(layer(small), expected)
    time.sleep(0.05)
    assert_same(out, seen)
    assert np.isnan(out).any()


def test_a_handler_that_returns_may_call_the_library(each_launcher, rng):
    layer, small = Conv2d(defeating(101)), noise(rng, (101, 101), "f8")
    expected, results, x = layer(small), [], np.tile(small, (6, 6))
    plan = layer.plan(x.shape, x.dtype)
    out = np.full(plan.out_shape, np.nan)

    def handler(_):
        if not results and np.isnan(out[-1, -1]) and not np.isnan(out[0, 0]):
            results.append(layer(small))

    with ticking(handler):
        plan(x, out)
    assert_same(results, [expected])
    assert (out[::101, ::101] == expected).all() and not np.isnan(out).any()


@task_routine("out")
def uneven(task):
    """Task 0 ends once task 1 has begun, and task 1 counts for many seconds."""
    for _ in loop_while(lambda: task.number.equals(0) & load_record(task.out, int).equals(0)):
        take_ticket(task.out + 8)
        checkpoint(task.watch)
    with when(task.number.equals(1)):
        for _ in loop(0, 10**10):
            take_ticket(task.out)
            checkpoint(task.watch)


@pytest.mark.parametrize("pool", [False, True])
def test_the_wait_for_another_threads_task_stops(monkeypatch, pool):
    if fastequi.get_num_threads() < 2:
        pytest.skip("needs two threads")
    if pool:
        monkeypatch.setattr(threads, "layer", lambda: "pool")
    counts, work = (
        np.zeros(2, np.int64),
        jobs.Work(uneven(), [0], Tables(), Blocking(0, 2, 2, 1e10)),
    )
    run = jobs.launcher(work, [Place(0)]).run

    def handler(_):
        if counts[0]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ticking(handler):
        run((counts,))
    reached = counts[0]
    time.sleep(0.05)
    assert counts[0] == reached < 10**10


def test_ctrl_c_while_compiling_leaves_the_compiler_whole(tmp_path):
    code = """
        import signal, threading
        import numpy as np, fastequi
        from numba.core import event

        stopped, finished = threading.Semaphore(0), []

        class CtrlC(event.Listener):
            def on_start(self, _):
                if not finished:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    finished.append(stopped.acquire(timeout=100))
            def on_end(self, _):
                pass

        def call():
            return fastequi.conv2d(np.float32([[1, 2, 3]]), [[1, 1]])

        event.register("numba:compile", CtrlC())
        try:
            call()
        except KeyboardInterrupt:
            stopped.release()
        print(call(), finished)
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "[[3. 5.]] [True]\n"
