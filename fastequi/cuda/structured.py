"""Plan the launch that sums a convolution's structured channels, after any plain sum of all."""

import functools
from typing import Any

import numpy as np

from ..kernels.cuda import structured as kernels
from ..kernels.cuda.pack import Matrix
from ..kernels.rules.structure import FACTORS, KIND, PLAIN
from ..problem.arrays import DeviceArray
from ..problem.convolution import Problem
from ..problem.dtypes import format_of
from ..problem.geometry import ceil_div
from ..program.steps import Operand, Prepared
from .buffer import Buffer
from .driver import BoundKernel, Gpu
from .frames import style_and_frame
from .launches import GpuLaunch, Packed
from .work import StreamWork

_BLOCKS_PER_MULTIPROCESSOR = 8


class Structured:
    """It adds the kernels' descriptions to the weights that a plain launch has packed."""

    def __init__(self, problem: Problem, plain: GpuLaunch, matrix: Matrix, gpu: Gpu) -> None:
        x, (packed, _), out = plain.operands
        rows, columns, types, options = (
            problem.rows,
            problem.columns,
            problem.types,
            problem.options,
        )
        self._gpu, self._dtype, self._at = gpu, types.precision, packed.size
        self._shape = channels, _ = (
            problem.groups * problem.outputs,
            FACTORS + rows.taps + columns.taps,
        )
        forms = format_of(problem.sum_type), format_of(types.precision)
        describe = BoundKernel(
            gpu,
            kernels.describe(rows.taps, columns.taps, *forms, threads=kernels.THREADS),
            ceil_div(channels, kernels.THREADS),
            kernels.Weights(0, matrix, self._at),
        )
        described = Packed(
            key=(packed.key, "described"),
            sources=packed.sources,
            make=functools.partial(_pack_and_describe, packed, describe),
            size=packed.size + self._dtype.itemsize * channels * self._shape[1],
        )

        style, frame = style_and_frame(
            problem.x, problem.out, problem.slides, types, types.precision, options.activation,
            options.slope,
        )  # fmt: skip
        pieces = (
            problem.out.shape.images * rows.outputs * ceil_div(columns.outputs, kernels.THREADS)
        )
        parts = min(pieces, ceil_div(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors, channels))
        arguments = kernels.StructuredArguments(
            x=0,
            weights=0,
            out=0,
            frame=frame,
            matrix=matrix,
            descriptions_at=self._at,
            parts=parts,
        )
        kernel = kernels.structured(style, forms[0], threads=kernels.THREADS)
        notes = (plain.notes or {}) | {
            "algorithm": "passes by the weight's structure",
            "threads": f"{kernels.THREADS} in each of {channels * parts} blocks",
        }
        operands = x, Operand(described), out
        self.launches = [
            plain._replace(operands=operands),
            GpuLaunch(BoundKernel(gpu, kernel, channels * parts, arguments), operands, notes),
        ]

    def idle(self, made: dict[Prepared, Buffer]) -> list[GpuLaunch]:
        """The launches that have no channel to do, under weights that were prepared for good."""
        gpu, packed = self._gpu, made[self.launches[0].operands[1].buffer]
        with gpu.outside_capture(), StreamWork(gpu, gpu.private_stream) as work:
            found = DeviceArray(
                packed.address + self._at, self._shape, self._dtype, None, gpu.index
            )
            is_plain = work.fetch(found)[:, KIND] == PLAIN
        wanted = np.any(is_plain), not np.all(is_plain)
        return [
            launch for launch, is_wanted in zip(self.launches, wanted, strict=True) if not is_wanted
        ]


def _pack_and_describe(
    packed: Packed, describe: BoundKernel, work: StreamWork, address: int, *weights: Any
) -> None:
    packed.make(work, address, *weights)
    describe(work.stream, address)
