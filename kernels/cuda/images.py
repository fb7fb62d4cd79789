"""Read a padded input and write a finished output, in any layout and format."""

from typing import Any, NamedTuple

from ..ir.trace import I32, I64, Cell, Operand, Value, constant, select, when
from ..rules.activations import ACTIVATIONS
from ..rules.axes import Axes
from ..rules.formats import convert, stored_type
from ..rules.padding import is_filled, source_index
from .block import displaced, from_bits, load, resized, split, store, widen
from .plain import traced

_LAST_FILL = -2  # an index, as FILLED is for the first side's


class WindowStyle(NamedTuple):
    """What is known of an axis at compile time."""

    taps: int
    stride: int
    dilation: int
    mode: int
    has_two_fills: bool


class Style(NamedTuple):
    """What is known of both images at compile time. It never depends on their size, but `wide`."""

    rows: WindowStyle
    columns: WindowStyle
    depth: WindowStyle | None  # see `problem.arrays.Depth`
    depth_channels: int
    reads: tuple[str, ...]  # formats: x's, the precision, the sum's
    read_parts: int  # 2 if real channels pair up as complex ones
    x_is_complex: bool  # if not, a complex fill has made it so
    activation: str | None
    writes: tuple[str, ...]  # formats: the precision, the rounded result, out's
    write_parts: int
    wide: bool  # whether a count, or a stride within an image, needs 64 bits


class Fill(NamedTuple):
    """The bits of floats of the sum's type."""

    real: int
    imaginary: int


class Edge(NamedTuple):
    """An axis at run time."""

    size: int
    before: int
    outputs: int
    first_fill: Fill
    last_fill: Fill


class Frame(NamedTuple):
    """Both images at run time."""

    x: Axes  # strides
    out: Axes
    images: int
    rows: Edge
    columns: Edge
    depth: Edge
    depth_stride: int
    volume_stride: int
    slope: int  # the bits of a float of the precision


class Fetched:
    """A load in flight. Making several before asking for a `value` lets them overlap."""

    def __init__(self, address: Value, inside: Value, fill: Value, forms: tuple[str, ...]) -> None:
        self._inside, self._fill, self._forms = inside, fill, forms
        self._converts, stored = len(set(forms)) > 1, stored_type(forms[0])
        self._raw = Cell(constant(0, stored) if self._converts else fill)
        with when(inside):
            self._raw.value = load(address, stored)

    @property
    def value(self) -> Value:
        if not self._converts:
            return self._raw.value
        return select(self._inside, convert(self._raw.value, *self._forms), self._fill)


class Images:
    """Traced access to x and out. Channels are real ones, and integers have the type of `index`."""

    def __init__(self, x: Value, out: Value, frame: Any, style: Style) -> None:
        self._x, self._out, self._frame, self._style = x, out, frame, style
        self.index_type = I64 if style.wide else I32
        self.real = stored_type(style.reads[-1])

    def index(self, value: Operand) -> Value:
        return resized(value, self.index_type)

    def row(self, position: Value) -> Value:
        """The row of x at this place in the padded image, or a negative number for the fill."""
        return self._source(position, self._frame.rows, self._style.rows)

    def column(self, position: Value) -> Value:
        return self._source(position, self._frame.columns, self._style.columns)

    def _source(self, position: Value, edge: Any, window: WindowStyle) -> Value:
        position, size = position - self.index(edge.before), self.index(edge.size)
        index = self.index(traced(source_index, position, size, window.mode))
        return (
            select((index < 0) & (position >= 0), _LAST_FILL, index)
            if window.has_two_fills
            else index
        )

    def fetch(
        self, image: Value, channel: Value, row: Value, column: Value, wanted: Value | None = None
    ) -> Fetched:
        """x in the sum's type, at a result of `row` and one of `column`. Zero if not `wanted`."""
        frame, style = self._frame, self._style
        part, channel = split(channel, style.read_parts)
        zero, inside = constant(0, self.real), part >= 0
        if not style.x_is_complex:
            inside = part.equals(0)
        fill = zero
        # Earlier axes are padded first, so a corner takes the last one's fill.
        axes = [(row, frame.rows, style.rows), (column, frame.columns, style.columns)]
        first = self._x + widen(part) * int(style.reads[0][2:])
        if depth := style.depth:
            own, tap, group = split(channel, style.depth_channels, depth.taps)
            plane, volume = split(image, frame.depth.outputs)
            position = self.index(plane) * depth.stride + tap * depth.dilation
            axes.insert(0, (self._source(position, frame.depth, depth), frame.depth, depth))
            first += widen(axes[0][0]) * frame.depth_stride + widen(volume) * frame.volume_stride
            image, channel = image.like(0), group * style.depth_channels + own
        for index, edge, window in axes:
            if is_filled(window.mode):
                bits = select(part.equals(0), *edge.first_fill)
                if window.has_two_fills:
                    bits = select(
                        index.equals(_LAST_FILL), select(part.equals(0), *edge.last_fill), bits
                    )
                fill, inside = (
                    select(index < 0, from_bits(bits, self.real), fill),
                    inside & (index >= 0),
                )
        if wanted is not None:
            fill, inside = select(wanted, fill, zero), inside & wanted
        address = _address(first, frame.x, image, channel, row, column)
        return Fetched(address, inside, fill, style.reads)

    def finish(
        self, image: Value, channel: Value, row: Value, column: Value, total: Value, wanted: Value
    ) -> None:
        """Round a sum, apply the activation, and store it in the output's format if `wanted`."""
        frame, style = self._frame, self._style
        value = convert(total, style.reads[-1], style.writes[0])
        if style.activation:
            value = ACTIVATIONS[style.activation](value, from_bits(frame.slope, value.element))
        part, channel = split(channel, style.write_parts)
        first = self._out + widen(part) * int(style.writes[-1][2:])
        address = _address(first, frame.out, image, channel, row, column)
        with when(wanted):
            store(address, convert(value, *style.writes))


def _address(
    first: Value, strides: Any, image: Value, channel: Value, row: Value, column: Value
) -> Value:
    """The row comes last, so that the cells of a column share the rest."""
    plane = displaced(first + widen(image) * strides.images, channel, strides.channels)
    return displaced(displaced(plane, column, strides.columns), row, strides.rows)
