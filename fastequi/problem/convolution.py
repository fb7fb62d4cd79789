"""One immutable, validated description of a convolution. Everything downstream reads only this."""

import functools
import math
from dataclasses import dataclass

from ..kernels.rules import summation
from . import dtypes, geometry
from .arrays import Spec, View, check_out, view
from .dtypes import DType, Types
from .geometry import Slide, cross
from .options import Options, spatial_letters
from .structure import Structure


@dataclass(frozen=True)
class Problem:
    x: View
    out: View
    out_shape: tuple[int, ...]  # as the caller sees it
    slides: tuple[Slide, ...]  # one for each spatial axis
    groups: int
    shares_kernel: bool  # a bare kernel, which filters each channel
    bias_per_channel: bool
    types: Types
    options: Options
    reuses_weights: bool = True  # False if they are prepared anew for each call
    structure: Structure | None = None  # of the weight's values, if they have any
    finds_structure: bool = False  # whether that is looked for

    @property
    def rows(self) -> Slide:
        return self.slides[-2]

    @property
    def columns(self) -> Slide:
        return self.slides[-1]

    @property
    def inputs(self) -> int:
        """Real input channels in a group: a complex channel is two."""
        return self.x.shape.channels // self.groups * (1 + self.types.reads_complex)

    @property
    def outputs(self) -> int:
        """Real output channels in a group."""
        return self.out.shape.channels // self.groups * (1 + self.types.is_complex)

    @functools.cached_property
    def area(self) -> int:
        return math.prod([slide.taps for slide in self.slides])

    @property
    def taps(self) -> int:
        """Terms in the sum for one real output."""
        return self.inputs * self.area

    @property
    def _kernel_sides(self) -> tuple[int, int]:
        return self.area // self.columns.taps, self.columns.taps

    @functools.cached_property
    def sum_type(self) -> DType:
        """Only an exact result pays for a long, thin kernel's wider sum."""
        is_wide = summation.is_large if self.options.exact else summation.is_broad
        return dtypes.FLOAT64 if is_wide(*self._kernel_sides) else self.types.precision

    @functools.cached_property
    def is_compensated(self) -> bool:
        size = self.types.precision.itemsize
        return self.options.exact and summation.is_compensated(*self._kernel_sides, size)

    @functools.cached_property
    def partial(self) -> summation.Partial:
        return summation.partial_sum(self.inputs, *self._kernel_sides, self.is_compensated)

    @property
    def converts_x(self) -> bool:
        """Whether x holds anything but the very values that are summed."""
        is_as_summed = self.x.dtype == self.types.precision == self.sum_type
        return not is_as_summed or self.types.reads_complex or self.x.is_virtual

    @property
    def converts_sums(self) -> bool:
        return not self.out.dtype == self.types.rounded == self.types.precision == self.sum_type

    def __str__(self) -> str:
        options, kernel = self.options, [slide.taps for slide in self.slides]
        weight = self.out.shape.channels, self.x.shape.channels // self.groups, *kernel
        padding = tuple((slide.before, slide.after) for slide in self.slides)
        return ", ".join(
            [
                f"x {cross(self.x.shape)} {self.x.dtype.name} in {options.layout_name}",
                f"weight {cross(weight)}",
                f"stride {cross(options.stride)}",
                f"dilation {cross(options.dilation)}",
                f"padding {padding} {'/'.join(dict.fromkeys(map(str, options.modes)))}",
                *filter(
                    None, [options.activation, "omitting NaN" * (options.nan_policy == "omit")]
                ),
            ]
        )


def check_weights(weight: Spec, bias: Spec | None, options: Options) -> None:
    """Everything that can be known to be wrong before there is an input."""
    dtypes.check("weight", weight.dtype)
    if len(weight.shape) not in (options.rank, options.rank + 2) or 0 in weight.shape:
        kernel = ", ".join(f"k{letter}" for letter in spatial_letters(options.rank))
        raise ValueError(
            f"weight must have shape (O, C/groups, {kernel}) or ({kernel}), with no empty axis, "
            f"got {weight.shape}"
        )
    if bias is not None:
        if bias.dtype.kind == "U":
            raise TypeError(
                "bias has type str: it is the argument after the weight, as in PyTorch. Pass a "
                "padding by name, as in padding='same' or padding_mode='reflect'"
            )
        dtypes.check("bias", bias.dtype)
        if len(bias.shape) > 1:
            raise ValueError(
                f"bias must be a scalar or one value a channel, got shape {bias.shape}"
            )
    if len(weight.shape) > options.rank:
        if weight.shape[0] % options.groups:
            raise ValueError(
                f"groups={options.groups} must divide the weight's {weight.shape[0]} "
                "output channels"
            )
        _check_bias(bias, weight.shape[0])


def _check_bias(bias: Spec | None, channels: int) -> None:
    if bias is not None and bias.shape not in ((), (channels,)):
        raise ValueError(
            f"bias must be a scalar or have shape ({channels},), one value for each output "
            f"channel, got shape {bias.shape}"
        )


def describe(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    options: Options,
    out: Spec | None,
    channels_last: bool = False,
) -> Problem:
    """`channels_last` is `arrays.Origin`'s, and gives the strides of a result that has no `out`."""
    check_weights(weight, bias, options)
    rank, groups = options.rank, options.groups
    shares_kernel = len(weight.shape) == rank
    expected = None if shares_kernel else weight.shape[1] * groups
    arranged, image = geometry.image_axes(x.shape, options.layout, expected, rank=rank)
    if shares_kernel:
        if groups not in (1, image.channels):
            raise ValueError(
                f"a {rank}-D weight filters each of the {image.channels} channels separately; "
                f"leave out groups={groups}"
            )
        groups = image.channels
        _check_bias(bias, groups)
    elif image.channels != expected:
        fitting, rest = divmod(image.channels, weight.shape[1])
        hint = "" if rest or weight.shape[0] % fitting else f"; groups={fitting} would fit"
        raise ValueError(
            f"x of shape {x.shape} has {image.channels} channels in layout "
            f"{options.layout_name}, but weight of shape {weight.shape} with "
            f"groups={groups} needs {expected}{hint}"
        )

    dtypes.check("x", x.dtype)
    types = dtypes.resolve(
        x.dtype, weight.dtype, bias and bias.dtype, options.any_fill, options.dtype
    )
    if options.activation and types.is_complex:
        raise TypeError(
            f"activation={options.activation!r} needs a real result, not {types.result}"
        )

    slides = geometry.slides(image[2:], weight.shape[-rank:], options)
    channels = groups if shares_kernel else weight.shape[0]
    shape = image.images, channels, *(slide.outputs for slide in slides)
    result_ndim = max(len(x.shape), rank if shares_kernel else rank + 1)
    result = geometry.arrangement(result_ndim, options.layout, rank)
    out = check_out(out, result.pick(shape), types.result, channels_last)
    return Problem(
        x=view(x, arranged),
        out=view(out, result),
        out_shape=out.shape,
        slides=slides,
        groups=groups,
        shares_kernel=shares_kernel,
        bias_per_channel=bias is not None and bias.shape != (),
        types=types,
        options=options,
    )
