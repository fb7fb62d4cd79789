"""The same source on narrower vectors, by telling Numba to compile for an older chip."""

import pytest
from fingerprint import digests
from support import TESTS, output_of, start_python

from fastequi.kernels.cpu.engine import target

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
needs_avx512 = pytest.mark.skipif(target.NAME != "AVX-512", reason="the other tests ran on this")
needs_x86 = pytest.mark.skipif(target.NAME == "NEON", reason="every 64-bit Arm chip has NEON")


@needs_avx512
def test_the_kernels_under_avx2():
    names = "kernels", "exact_fft", "inexact", "passes", "variants"
    files = [TESTS / "cpu" / f"test_{name}.py" for name in names]
    arguments = "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files
    assert " passed" in output_of(start_python(*arguments, PYTEST_ADDOPTS=None, **AVX2))


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param("AVX2", AVX2, marks=needs_avx512),
        pytest.param("generic", GENERIC, marks=needs_x86),
    ],
)
def test_vector_widths_agree(name, chip):
    assert output_of(start_python(TESTS / "fingerprint.py", **chip)).split() == [name, *digests()]
