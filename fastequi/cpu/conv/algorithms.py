"""The algorithms that the dispatcher chooses from."""

from ...program.schedule import Algorithm
from . import arrangements, fft, passes, stencil, windows, winograd

ALGORITHMS: list[Algorithm] = [
    arrangements.ChannelVectors,
    arrangements.ChannelVectorsInPlace,
    arrangements.DepthwiseVectors,
    arrangements.DepthwiseVectorsInPlace,
    arrangements.PixelVectors,
    arrangements.PlaneColumns,
    arrangements.InterleavedColumns,
    stencil.PlaneColumnsInPlace,
    stencil.InterleavedColumnsInPlace,
    windows.ClippedWindows,
    winograd.LargeWinograd,
    winograd.SmallWinograd,
    fft.Fourier,
    passes.PlanePasses,
    passes.InterleavedPasses,
]
