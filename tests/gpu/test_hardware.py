"""What only a real GPU can show: its streams and graphs, full-size layers and huge offsets."""

import os

import numpy as np
import pytest
from support import assert_same, in_layout, noise

import fastequi as fe

if os.environ.get("FASTEQUI_TEST_GPU") != "1":
    pytest.skip("needs a GPU and FASTEQUI_TEST_GPU=1", allow_module_level=True)
torch = pytest.importorskip("torch")
_BUSY_CYCLES = 200_000_000


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("x", "weight"),
    [((16, 64, 56, 56), (64, 64, 3, 3)), ((8, 96, 56, 56), (7, 7)), ((1, 1, 999, 1001), (31, 31))],
)
def test_a_full_chip_gives_the_same_bits(rng, x, weight, layout):
    x, weight = in_layout(noise(rng, x), layout), noise(rng, weight)
    options = {"padding_mode": "reflect", "activation": "gelu", "layout": layout}
    assert_same(*(fe.conv2d(x, weight, device=device, **options) for device in ("cuda", "cpu")))


@pytest.mark.parametrize("is_given", [False, True])
def test_call_follows_earlier_work_and_does_not_block(is_given):
    layer, x = fe.Conv2d(np.ones((3, 3))), torch.zeros(64, 64, device="cuda")
    current, other = torch.cuda.Stream(), torch.cuda.Stream()
    stream = other if is_given else None
    with torch.cuda.stream(current):
        layer(x, stream=stream)
        torch.cuda.synchronize()
        torch.cuda._sleep(_BUSY_CYCLES)
        x.fill_(1)
        y = layer(x, stream=stream)
        assert not current.query()
    torch.cuda.synchronize()
    assert (y == 9).all()


def test_cuda_graph():
    x, weight = torch.zeros(64, 64, device="cuda"), torch.ones(3, 3, device="cuda")
    layer, graph = fe.Conv2d(weight), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fe.conv2d(layer(x), weight)
    x.fill_(1)
    graph.replay()
    assert (y == 81).all()


def test_cuda_graph_with_a_second_stream_outlives_its_layer():
    x, graph, side = torch.zeros(64, 64, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(_BUSY_CYCLES)
        x.add_(1)
        y = fe.Conv2d(np.ones((3, 3)))(x, stream=side)
        torch.cuda.current_stream().wait_stream(side)
    fe.Conv2d(np.zeros((3, 3)))(x)  # which would take the first one's memory
    graph.replay()
    assert (y == 9).all()


def test_more_than_2_to_the_31_elements():
    x = torch.zeros(50_000, 45_000, dtype=torch.uint8, device="cuda")
    x[-2, -2] = 1
    weight = np.arange(1, 10).reshape(3, 3)
    y = fe.conv2d(x, weight, padding=1, flip=True, dtype="u1")
    assert y[-3:, -3:].tolist() == weight.tolist() and y[:-3].amax() == 0
