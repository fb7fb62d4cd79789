"""Describe the structure of each of a weight's kernels."""

from typing import Any, NamedTuple

from ...ir.trace import FLOATS, Operand, Value, loop
from ...rules.structure import FACTORS, describe
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.records import load_record


class Analysis(NamedTuple):
    kernels: int
    rows: int
    columns: int


@task_routine("weight", "descriptions")
def analysis(task: Any, size: int) -> None:
    kernels, rows, columns = load_record(task.details, Analysis)

    def one(kernel: Value) -> None:
        def read(u: Value, v: Value) -> Value:
            return load(task.weight + ((kernel * rows + u) * columns + v) * size, FLOATS[size])

        def write(index: Operand, value: Value) -> None:
            store(task.descriptions + (kernel * (FACTORS + rows + columns) + index) * size, value)

        describe(read, rows, columns, write)

    for kernel in loop(0, kernels):
        one(kernel)
