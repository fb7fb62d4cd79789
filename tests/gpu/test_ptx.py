"""Each kind of kernel compiles and assembles for real GPUs, and rounds only as written."""

import inspect
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from fake_driver import FakeDriver, Status
from support import ACTIVATIONS

import fastequi as fe
from fastequi.cuda import driver

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
from fastequi.kernels.cuda import copy, ptx, toolchain
from fastequi.kernels.cuda.block import load, store, traced_kernel
from fastequi.kernels.ir.trace import F32

# x, weight, x's type, options
CASES = {
    "dense": ((32, 64, 56, 56), (64, 64, 3, 3), "f4", {"padding": 1, "activation": "relu"}),
    "dense_f64": ((32, 64, 56, 56), (64, 64, 3, 3), "f8", {"padding_mode": "circular"}),
    "pointwise": ((32, 256, 56, 56), (64, 256, 1, 1), ml_dtypes.bfloat16, {}),
    "dense_nhwc": ((32, 56, 56, 64), (64, 64, 3, 3), "f2", {"padding": 1, "layout": "NHWC"}),
    "stem": ((32, 3, 224, 224), (64, 3, 7, 7), "u1", {"padding": 3, "stride": 2}),
    "depthwise": ((32, 96, 56, 56), (7, 7), "f4", {"padding_mode": ("symmetric", "replicate")}),
    "photo": ((720, 1280, 3), (5, 5), "u1", {"padding": 2, "layout": "NHWC", "dtype": "u1"}),
    "large": ((1024, 1024), (63, 63), "f4", {"padding": "same"}),
    "large_f64": ((1024, 1024), (31, 31), "f8", {"padding": "same"}),
    "complex": ((512, 512), (3, 3), ">c8", {"padding_mode": "constant", "fill": 1j}),
    "integers": ((64, 64), (1, 2), "u8", {"dtype": "i8"}),
    "huge": ((70_000, 70_000), (3, 3), "?", {"padding_mode": "circular", "dtype": "f2"}),
    **{name: ((64, 64), (1, 1), "f4", {"activation": name}) for name in ACTIVATIONS[1:]},
    "gelu_f64": ((64, 64), (1, 1), "f8", {"activation": "gelu"}),
}  # fmt: skip
COPY = copy.copy(4, 1, threads=copy.THREADS)
USES_FLOAT64 = {"dense_f64", "large", "large_f64", "integers", "gelu_f64"}


def check_compiles(kernel, capability, uses_float64):
    text = ptx.to_ptx(kernel, capability)
    entry = text.partition(".entry")[2].partition(")")[0]
    assert re.findall(r"\.param (\S+)", entry) == [".u64"] * (kernel.words + 1)  # as `Launch` sends
    assert not re.search(r"\.ftz|\.approx|\.full|\.local|\bcall\b", text)
    assert not re.search(r"\b(add|sub|mul|mad|div)\.f(32|64)", text)  # ptxas may fuse these
    assert uses_float64 or ".f64" not in text

    _, log = toolchain.assemble(text, capability, "-Xptxas=-v", "-verbose", "-no-cache")
    assert " 0 bytes spill stores" in log
    return text


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_convolution(fake, monkeypatch, name, capability):
    x, weight, dtype, options = CASES[name]
    monkeypatch.setattr(driver.gpu(0), "multiprocessors", 132)
    monkeypatch.setattr(driver.gpu(0), "_functions", {})
    monkeypatch.setattr(fake, "_run", lambda *launch: None, raising=False)
    fe.Conv2d(np.ones(weight, "f4"), 1.0, device="cuda", **options).plan(x, dtype)
    convolve, *structured, pack = driver.gpu(0)._functions
    check_compiles(convolve, capability, name in USES_FLOAT64)
    assert len(structured) == 2 * (name in ("depthwise", "photo", "large", "large_f64"))
    for kernel in structured:
        check_compiles(kernel, capability, name in USES_FLOAT64)
    if name in ("complex", "large"):
        check_compiles(pack, capability, True)


class Pair(NamedTuple):
    x: int
    out: int


def test_a_product_and_a_sum_are_not_fused():
    @traced_kernel(Pair)
    def multiply_then_add(arguments, block):
        value = load(arguments.x, F32)
        store(arguments.out, value * value + value)

    text = check_compiles(multiply_then_add(threads=32), (9, 0), False)
    assert "mul.rn.f32" in text and "add.rn.f32" in text and "fma" not in text


def test_machine_code_is_kept_and_a_damaged_copy_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(ptx, "cache_folder", lambda: str(tmp_path))
    kernel = COPY
    name, cubin = ptx.machine_code(kernel, (9, 0))
    assert cubin.startswith(b"\x7fELF") and name in cubin
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    rebuilt = ptx.machine_code(kernel, (9, 0))
    assert len(rebuilt[1]) == len(cubin)
    monkeypatch.setattr(ptx, "to_ptx", None)
    assert ptx.machine_code(kernel, (9, 0)) == rebuilt


@pytest.mark.parametrize("library", toolchain.Releases._fields)
def test_another_toolkit_does_not_take_the_kept_code(tmp_path, monkeypatch, library):
    monkeypatch.setattr(ptx, "cache_folder", lambda: str(tmp_path))
    ptx.machine_code(COPY, (9, 0))
    releases = toolchain.releases()
    other = releases._replace(**{library: (releases.nvjitlink[0], 99)})
    monkeypatch.setattr(toolchain, "releases", lambda: other)
    monkeypatch.setattr(toolchain, "assemble", lambda *_: (b"its own", ""))
    assert ptx.machine_code(COPY, (9, 0))[1] == b"its own"


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(ptx, "cache_folder", lambda: str(tmp_path / "gone"))
    assert ptx.machine_code(COPY, (9, 0))[1].startswith(b"\x7fELF")


def test_ptx_from_a_later_release_than_the_assembler(monkeypatch):
    releases = toolchain.releases()
    text = re.sub(r"\.version \S+", ".version 9.99", ptx.to_ptx(COPY, (9, 0)))
    monkeypatch.setattr(toolchain, "releases", lambda: releases._replace(nvvm=(12, 0, 0)))
    with pytest.raises(RuntimeError, match="version"):
        toolchain.assemble(text, (9, 0))
    monkeypatch.setattr(toolchain, "releases", lambda: releases._replace(nvvm=(13, 99, 0)))
    assert toolchain.assemble(text, (9, 0))[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (8, 9), (10, 0), (12, 0)], ids=str)
def test_other_chips(fake, capability):
    fe.conv2d(np.ones((9, 9), "f2"), np.ones((3, 3)), activation="gelu", device="cuda")
    for kernel in fake.kernels:
        assert toolchain.assemble(ptx.to_ptx(kernel, capability), capability)[0]


def test_the_stand_in_driver_has_the_real_ones_interface():
    from cuda.bindings import driver as real

    assert all(getattr(real.CUresult, status.name) == status for status in Status)
    for name, member in vars(FakeDriver).items():
        if name.startswith("CU") and inspect.isclass(member):
            assert set(getattr(member, "__members__", [])) <= set(dir(getattr(real, name)))
        elif name.startswith("_cu"):
            count = len(inspect.signature(getattr(real, name[1:])).parameters)
            inspect.signature(member).bind(*range(count + 1))
