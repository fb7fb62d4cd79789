"""Call any function on shifted copies of an input, and read what it returns."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..api.translation import translate
from ..interop.arrays import as_array, origin_of, placed
from ..problem import dtypes, geometry
from ..problem.arrays import Array
from ..problem.meaning import is_chunked, refuse_loading
from ..problem.options import Options, Pair
from .numerics import differs

_KEPT_OUTPUTS = 8


class Probe:
    """`f` on `x`. Outputs are (samples, channels, rows, columns); a vector's has one pixel."""

    def __init__(self, f: Callable[[Any], Any], x: Any, options: Options, errstate: Any) -> None:
        """`errstate` says what NumPy does about floating-point errors within `f`."""
        self.f, self.x, self.options, self.errstate = f, x, options, errstate
        refuse_loading("x", x)
        with _inference(f):
            self.host = as_array("x", x)
        dtypes.check("x", self.host.dtype)
        arranged, shape = geometry.image_axes(self.host.shape, options.layout)
        if shape.images == 0:
            raise ValueError(f"x of shape {self.host.shape} is an empty batch; pass an image")
        self.image = self.host.transpose(np.argsort(arranged.order)).reshape(shape)
        self.size: Pair = shape[2:]
        self._axes = arranged
        first = self._call((0, 0))
        self.out_shape, self.out_dtype = first.shape, first.dtype
        self.base = self._canonical(first)
        self.is_image = self.base.shape[2:] != (1, 1)
        self.output = functools.lru_cache(_KEPT_OUTPUTS)(self.fresh_output)

    def fresh_output(self, shift: Pair) -> Array:
        y = self._call(shift)
        if y.shape != self.out_shape:
            raise ValueError(
                f"f returned shape {self.out_shape}, and then {y.shape} for x shifted by {shift}; "
                "outputs of different shapes cannot be compared"
            )
        return self._canonical(y)

    def _call(self, shift: Pair) -> Array:
        layout, device = self.options.layout, self.options.device
        with _inference(self.f), np.errstate(**self.errstate):
            # Each call gets its own copy and gives one, in case `f` writes to either.
            y = self.f(translate(self.x, shift, layout=layout, device=device))
            if y is None or isinstance(y, tuple | Mapping) or _is_ragged(y):
                raise TypeError(
                    f"f must return one array, got {type(y).__name__}; wrap it to pick the array, "
                    "as in lambda x: f(x)[0]"
                )
            y = as_array("the result of f", y).copy()
        dtypes.check("the result of f", y.dtype)
        if y.size == 0:
            raise ValueError(f"f returned an empty array, of shape {y.shape}")
        return y

    def _canonical(self, y: Array) -> Array:
        """Find the spatial axes of an output, if it has any."""
        rank, first, rows = self.host.ndim, self.host.shape[0], self.size[0]
        is_batch = rank == 4 and y.ndim > 0 and len(y) == first
        if y.ndim < 2:
            return y.reshape(first if is_batch else 1, -1, 1, 1)
        if y.ndim == 2:
            is_one_row = len(y) == 1 < rows
            has_a_row_per_channel = rank == 3 and len(y) == first != rows
            if is_batch or is_one_row or has_a_row_per_channel:  # vectors, and no image
                return y[..., None, None]
        # The input's layout, unless only the other one shows the input's size.
        usual, other = y.shape[-2:], y.shape[-3:-1]
        channels_last = self.options.layout == "NHWC" and y.ndim > (3 if is_batch else 2)
        if (usual == self.size) != (other == self.size):
            channels_last = other == self.size
        y = np.moveaxis(y, -1, -3) if channels_last else y
        return y.reshape(first if is_batch and len(y) == first else 1, -1, *y.shape[-2:])

    def refuse_repeats(self, axis: int, cells: int) -> None:
        image = self.image
        if cells < self.size[axis] and not differs(image, np.roll(image, cells, 2 + axis)).any():
            name = ("rows", "columns")[axis]
            pattern = f"repeats every {cells} {name}" if cells > 1 else f"has identical {name}"
            raise ValueError(f"x {pattern}, so shifting it shows nothing; try random noise")

    def enlarged(self, factors: Pair) -> "Probe":
        """The same function on a larger image, of pixels drawn from the first sample of `x`."""
        draw, size = np.random.default_rng(0).integers, np.multiply(self.size, factors)
        large = self.image[:1, :, draw(self.size[0], size=size), draw(self.size[1], size=size)]
        return self._on(large, self.errstate)

    def with_image(self, image: Array) -> "Probe | None":
        """The same function on other values, or None if it does not take them."""
        try:
            other = self._on(image.astype(self.host.dtype), {"all": "ignore"})
        except Exception:  # `f` is the caller's, and may check its input
            return None
        return other if other.base.shape == self.base.shape else None

    def _on(self, image: Array, errstate: Any) -> "Probe":
        """`f` gets `image` with the axes of `x`, and as the same kind of array."""
        missing = [axis for axis in range(4) if axis not in self._axes.order]
        x = image.transpose(*missing, *self._axes.order).reshape(self._axes.pick(image.shape))
        x = np.ascontiguousarray(x, dtypes.native(x.dtype))
        if is_chunked(self.x):
            x = sys.modules["dask.array"].from_array(x)
        else:
            x = placed(x, origin_of("x", self.x))
        return Probe(self.f, x, self.options, errstate)


def _is_ragged(y: Any) -> bool:
    return isinstance(y, list) and len({getattr(item, "shape", None) for item in y}) > 1


@contextlib.contextmanager
def _inference(f: Any) -> Iterator[None]:
    """Turn PyTorch's gradients off, and keep its modules from learning anything from us."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    owner, thread = getattr(f, "__self__", f), threading.get_ident()
    for module in owner.modules() if isinstance(owner, torch.nn.Module) else ():
        if module.training:
            raise _in_training(module)

    def refuse_hidden(module: Any, _: Any) -> None:
        """A module that `f` merely calls is harmless unless it has statistics."""
        keeps_statistics = any(True for _ in module.buffers(recurse=False))
        if module.training and keeps_statistics and threading.get_ident() == thread:
            raise _in_training(module)

    with torch.no_grad(), torch.nn.modules.module.register_module_forward_pre_hook(refuse_hidden):
        yield


def _in_training(module: Any) -> ValueError:
    return ValueError(
        f"f runs a {type(module).__name__} in training mode, where shifted copies of x would "
        "change its statistics; call .eval() on the model first"
    )
