"""The algorithms that the dispatcher chooses from."""

from ...program.schedule import Algorithm
from . import arrangements, fft, separable, stencil, windows, winograd

ALGORITHMS: list[Algorithm] = [
    arrangements.ChannelVectors,
    arrangements.ChannelVectorsInPlace,
    arrangements.PixelVectors,
    arrangements.PlaneColumns,
    arrangements.InterleavedColumns,
    stencil.InPlacePixels,
    stencil.InPlaceChannels,
    windows.WindowByWindow,
    *winograd.ALGORITHMS,
    fft.Fourier,
    separable.SeparablePasses,
]
