"""One name for each of PyTorch's operations, and the families that names fall into."""

import functools
import re
from typing import Any

import torch
from torch.nn import functional

from ..internals import constant, library_of

# Patterns for `matches`.
WINDOW = r".*(conv(?!ert)|pool|fold|2col|2im|upsample|interpolate|pixel_).*"
PADDING = r"pad|constant_pad_nd|\w+_pad[123]d"
UPSAMPLER = r".*(upsample|interpolate|pixel_shuffle|repeat_interleave|kron|expand).*"
INTERPOLATION = r".*(linear|cubic|lanczos).*"
CONTRACTION = (
    "matmul|bmm|baddbmm|einsum|tensordot|linear|scaled_dot_product_attention|"
    "multi_head_attention_forward"
)
RECURRENCE = "lstm|gru|rnn_tanh|rnn_relu"

_QUESTIONS = {"dim", "size", "stride", "numel", "len", "backward", "grad", "set"}
_VIEWS = {"T", "H", "mT", "mH", "data", "real", "imag"}  # the attributes that are tensors


@constant
@functools.cache
def matches(name: str, pattern: str) -> bool:
    return re.fullmatch(pattern, name) is not None


@torch.compiler.assume_constant_result
def name_of(function: Any) -> str | None:
    """The same for all spellings of one operation. None if it gives no tensor."""
    return _find_name(function)


@functools.lru_cache(4096)
def _find_name(function: Any) -> str | None:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        attribute = getattr(function.__self__, "__name__", "")
        return attribute if attribute in _VIEWS else None
    library, name = library_of(function), name.partition(".")[0].strip("_")
    if library not in (None, "aten", "prims"):
        return f"{library}::{name}"
    if name == "unfold" and function is not functional.unfold:
        return "Tensor.unfold"
    return None if name in _QUESTIONS or name.startswith("is_") else name
