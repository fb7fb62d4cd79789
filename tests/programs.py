"""An operation of several steps, such as a fused function would make."""

import numpy as np

from fastequi import conv2d, max_pool2d
from fastequi.api.calls import operation
from fastequi.problem.options import parse_options
from fastequi.program import toolkit
from fastequi.program.convolution import convolution
from fastequi.program.steps import Call, Operand, Program, Temporary


def _describe(call, device):
    """Two convolutions with a max pool between them."""
    (x,), (first, bias, second) = call.inputs, call.weights
    options = parse_options(padding=1, device=device).arguments().values()
    before = convolution(Call((x,), (first, bias)), *options)
    pool = toolkit.pool(Call((before.result,)), "max", 2, None, None, None, 0, "NCHW", device)
    after = convolution(Call((pool.result,), (second,), call.out), *options)
    x, first, bias, second, out = call.operands(after.result)
    sums, peaks = (Operand(Temporary(*part.result[:2])) for part in (before, pool))
    operands = (x, first, bias, sums), (sums, peaks), (peaks, second, out)
    steps = [
        part.steps[0]._replace(operands=own)
        for part, own in zip((before, pool, after), operands, strict=True)
    ]
    return Program(call, before.problem, after.result, steps)


small_network = operation(_describe, names=("x", "first", "bias", "second"))


def step_by_step(x, first, bias, second):
    return conv2d(max_pool2d(conv2d(x, first, bias, padding=1), 2), second, padding=1)


def arrays(rng):
    shapes = (2, 3, 20, 22), (5, 3, 3, 3), (5,), (4, 5, 3, 3)
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)
