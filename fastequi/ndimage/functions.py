"""The public functions. Their arguments are those of their namesakes in `scipy.ndimage`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from . import definitions
from .calls import requests, weighted_requests

Integers: TypeAlias = int | Sequence[int]
Reals: TypeAlias = float | Sequence[float]
Modes: TypeAlias = str | Sequence[str]
Radii: TypeAlias = int | Sequence[int | None] | None

_correlation = weighted_requests(definitions.correlation)
_correlation1d = weighted_requests(definitions.correlation1d)
_gaussian = requests(definitions.gaussian)
_gaussian1d = requests(definitions.gaussian1d)
_gaussian_derivatives = requests(definitions.gaussian_derivatives)
_uniform = requests(definitions.uniform)
_uniform1d = requests(definitions.uniform1d)
_edges = requests(definitions.edges)
_laplacian = requests(definitions.laplacian)


def correlate(
    input: Any,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """Sum each cell's window under `weights`, which are conjugated if they are complex.

    A zero weight lies outside the window, so a NaN or an infinity under it does not spread.

    Args:
        input: an array of any rank, of any kind that `conv2d` takes.
        weights: with one axis for each of `axes`. Up to three need not be separable.
        output: the result's type, or an array to fill, which may be `input`. The default is the
            input's type. Integers are rounded once, and saturated.
        mode: what lies beyond `a b c`: "reflect" (`c b a`), "mirror" (`b a`), "nearest" (`c c`),
            "wrap" (`a b c`) or "constant" (`cval`).
        origin: moves the window towards lower indices, by this many cells on each axis.
        axes: those to filter along; all by default.
        exact: False permits faster algorithms whose rounding depends on position.
        device: None (where `input` lives), "cpu", "cuda", "cuda:N" or "auto".
        nan_policy: "omit" leaves NaNs out and reweighs the other cells, under weights of one sign.
    """
    return _correlation(weights, False, mode, origin, axes, cval, exact, device, nan_policy)(
        input, output
    )


def convolve(
    input: Any,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """`correlate` with the weights and the origin mirrored, and nothing conjugated."""
    return _correlation(weights, True, mode, origin, axes, cval, exact, device, nan_policy)(
        input, output
    )


def correlate1d(
    input: Any,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """`correlate` along one axis, except that a NaN spreads under a zero weight too."""
    return _correlation1d(weights, False, mode, origin, axis, cval, exact, device, nan_policy)(
        input, output
    )


def convolve1d(
    input: Any,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """`correlate1d` with the weights and the origin mirrored, and nothing conjugated."""
    return _correlation1d(weights, True, mode, origin, axis, cval, exact, device, nan_policy)(
        input, output
    )


def gaussian_filter(
    input: Any,
    sigma: Reals,
    order: Integers = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Radii = None,
    axes: Integers | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """Convolve with a Gaussian, or with its derivative of some `order`.

    The kernel reaches `radius` cells to each side, by default `truncate * sigma` rounded. `sigma`,
    `order`, `mode` and `radius` may have a value for each of `axes`, and a `sigma` of 0 leaves
    its axis alone. The other arguments are `correlate`'s.
    """
    return _gaussian(sigma, order, mode, truncate, radius, axes, cval, exact, device, nan_policy)(
        input, output
    )


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """`gaussian_filter` along one axis."""
    return _gaussian1d(sigma, axis, order, mode, truncate, radius, cval, exact, device, nan_policy)(
        input, output
    )


def uniform_filter(
    input: Any,
    size: Integers = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """The mean of a box of `size` cells along each of `axes`.

    `size` and `mode` may have a value for each axis. The other arguments are `correlate`'s.
    """
    return _uniform(size, mode, origin, axes, cval, exact, device, nan_policy)(input, output)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """`uniform_filter` along one axis."""
    return _uniform1d(size, axis, mode, origin, cval, exact, device, nan_policy)(input, output)


def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    exact: bool = True,
    device: str | None = None,
) -> Any:
    """Correlate with -1, 0, 1 along `axis`, and with 1, 2, 1 along every other axis."""
    return _edges(2, axis, mode, cval, exact, device, "propagate")(input, output)


def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    exact: bool = True,
    device: str | None = None,
) -> Any:
    """Correlate with -1, 0, 1 along `axis`, and with 1, 1, 1 along every other axis."""
    return _edges(1, axis, mode, cval, exact, device, "propagate")(input, output)


def laplace(
    input: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Integers | None = None,
    exact: bool = True,
    device: str | None = None,
) -> Any:
    """The sum of the second differences 1, -2, 1 along each of `axes`."""
    return _laplacian(mode, axes, cval, exact, device, "propagate")(input, output)


def gaussian_laplace(
    input: Any,
    sigma: Reals,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Integers | None = None,
    truncate: float = 4.0,
    radius: Radii = None,
    exact: bool = True,
    device: str | None = None,
) -> Any:
    """The sum of `gaussian_filter`'s second derivatives along each of `axes`."""
    return _gaussian_derivatives(
        2, sigma, mode, truncate, radius, axes, cval, exact, device, "propagate"
    )(input, output)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Reals,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Integers | None = None,
    truncate: float = 4.0,
    radius: Radii = None,
    exact: bool = True,
    device: str | None = None,
) -> Any:
    """The root of the sum of the squares of `gaussian_filter`'s first derivatives along `axes`.

    As in SciPy, `sigma` applies to all of the input's axes, and not only to `axes`.
    """
    return _gaussian_derivatives(
        1, sigma, mode, truncate, radius, axes, cval, exact, device, "propagate"
    )(input, output)
