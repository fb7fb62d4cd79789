"""Every argument against the naive sum, on whole numbers so that the results are equal."""

from calls import calls
from hypothesis import given
from support import assert_same


@given(calls())
def test_any_geometry(call):
    assert_same(call.run(), call.expected())
