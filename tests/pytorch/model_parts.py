"""Small models from parts that take and give (N, 4, H, W), and what converting them must give."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

CHANNELS = 4


def _conv(m, x, **options):
    return F.conv2d(x, m.weight, m.bias, **options)


def _down(m, x):
    return _conv(m, x, stride=2, padding=1)


def _up(m, x):
    return F.conv_transpose2d(x, m.weight, m.bias, 2, 1, 1)


def _nearest(x, factor=2):
    return F.interpolate(x, scale_factor=factor)


def _channel_attention(m, x):
    gate = F.conv1d(x.mean((2, 3)).view(x.shape[0], 1, -1), m.weight[:1, :1, 0], padding=1)
    return x * gate.sigmoid().view(x.shape[0], -1, 1, 1)


def _attention(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    return F.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).reshape(x.shape)


def _channels_last(m, x):
    y = F.linear(F.layer_norm(x.permute(0, 2, 3, 1), (CHANNELS,)), m.weight[..., 0, 0])
    return y.permute(0, 3, 1, 2)


def _strips(m, x):
    rows, columns = x.mean(3, keepdim=True), x.mean(2, keepdim=True).transpose(2, 3)
    gates = F.conv2d(torch.cat([rows, columns], 2), m.weight[..., :1, :1]).sigmoid()
    rows, columns = gates.split([x.shape[2], x.shape[3]], 2)
    return x * rows * columns.transpose(2, 3)


def _stencil(m, x):
    x = F.pad(x, (1, 1, 1, 1))
    return x[..., 2:, 1:-1] - x[..., 1:-1, :-2]


def _unfolded(m, x):
    return (m.weight.flatten(1) @ F.unfold(x, 3, padding=1)).view(x.shape)


def _shuffled(m, x):
    n, _, h, w = x.shape
    return x.reshape(n, 2, 2, h, w).transpose(1, 2).reshape(n, CHANNELS, h, w)


def _pasted(m, x):
    frame = x.new_zeros(*x.shape[:2], x.shape[2] + 2, x.shape[3] + 2)
    frame[..., 1:-1, 1:-1] = x
    return _conv(m, frame)


def _copied(m, x):
    frame = x.new_zeros(*x.shape[:2], x.shape[2] + 2, x.shape[3] + 2)
    frame[..., 1:-1, 1:-1].copy_(x)
    return _conv(m, frame)


def _space_to_depth(m, x):
    n, c, h, w = x.shape
    return _nearest(x.reshape(n, c, h // 2, 2, w // 2, 2).amax((3, 5)))


def _folded(m, x):
    return F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1)


def _rows_as_signals(m, x):
    n, c, h, w = x.shape
    rows = F.conv1d(x.transpose(1, 2).reshape(n * h, c, w), m.weight[:, :, 0], padding=1)
    return rows.view(n, h, c, w).transpose(1, 2)


def _as_volume(m, x, **options):
    return F.conv3d(x[:, :, None], m.weight[:, :, None], padding=(0, 1, 1), **options)[:, :, 0]


def _clamped_shift(m, x):
    return x[..., (torch.arange(x.shape[3]) + 1).clamp(max=x.shape[3] - 1)]


def _warped(m, x):
    move = x.new_tensor([[1, 0, 2 / x.shape[3]], [0, 1, 0]]).expand(len(x), 2, 3)
    return F.grid_sample(x, F.affine_grid(move, x.shape, False), align_corners=False)


# These have rules, or need none.
COVERED = {
    "layer": lambda m, x: m.layer(x),
    "layers down and up": lambda m, x: m.up(m.down(x).tanh()),
    "conv2d": lambda m, x: _conv(m, x, padding=1).tanh(),
    "conv2d same": lambda m, x: _conv(m, x, padding="same", dilation=2),
    "pad": lambda m, x: _conv(m, F.pad(x, (2, 0, 1, 1), "replicate")),
    "pad each axis": lambda m, x: _conv(m, F.pad(F.pad(x, (1, 1)), (0, 0, 1, 1)).tanh()),
    "pad a kernel": lambda m, x: F.conv2d(x, F.pad(m.weight, (1, 1, 1, 1)), padding=2),
    "shift by padding": lambda m, x: F.pad(x, (1, -1)),
    "stencil": _stencil,
    "unfold": _unfolded,
    "down and up": lambda m, x: _up(m, _down(m, x).tanh()),
    "pools": lambda m, x: _nearest(F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1)),
    "pyramid": lambda m, x: _nearest(F.avg_pool2d(x, 4), 4) + _nearest(F.max_pool2d(x, 2)),
    "slices": lambda m, x: _nearest(x[:, :, ::2][:, :, :, ::2] - x[..., 1::2, ::2]),
    "bilinear": lambda m, x: F.interpolate(_down(m, x), x.shape[2:], mode="bilinear"),
    "antialias": lambda m, x: F.interpolate(_down(m, x), None, 2, "bicubic", antialias=True),
    "up and down": lambda m, x: F.avg_pool2d(_nearest(x), 2),
    "channel attention": _channel_attention,
    "channels last": _channels_last,
    "channel shuffle": _shuffled,
    "strips": _strips,
    "image pooling": lambda m, x: x + F.interpolate(F.adaptive_avg_pool2d(x, 1), x.shape[2:]),
    "attention": _attention,
    "numpy's axes": lambda m, x: x.permute(*np.arange(4)).flip(np.int64(1)),
    "windows of channels": lambda m, x: x + x.unfold(1, 3, 1).sum((1, 4))[:, None],
    "roll": lambda m, x: x.roll(1, 3) * x.chunk(2, 1)[0].sum(1, keepdim=True).tanh(),
    "spectrum": lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x) * 2),
}
# These pad, stride or resample in other ways.
UNCOVERED = {
    "conv1d": _rows_as_signals,
    "conv1d on pixels": lambda m, x: F.conv1d(x.flatten(2), m.weight[:, :, 0], padding=1).view_as(
        x
    ),
    "conv3d": _as_volume,
    "strided conv3d": lambda m, x: _nearest(_as_volume(m, x, stride=(1, 2, 2))),
    "pool3d": lambda m, x: _nearest(F.avg_pool3d(x, (1, 2, 2))),
    "padded pool3d": lambda m, x: F.avg_pool3d(x, (1, 3, 3), 1, (0, 1, 1)),
    "indices": lambda m, x: F.max_pool2d(x, 3, 1, 1, return_indices=True)[0],
    "aten": lambda m, x: torch.ops.aten.conv2d(x, m.weight, None, [1, 1], [1, 1]),
    "convolution": lambda m, x: torch.convolution(
        x, m.weight, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1
    ),
    "constant_pad_nd": lambda m, x: _conv(m, torch.constant_pad_nd(x, (1, 1, 1, 1))),
    "cat": lambda m, x: torch.cat([x[..., 1:], torch.zeros_like(x[..., :1])], 3),
    "paste": _pasted,
    "copy": _copied,
    "fold": _folded,
    "gather": _clamped_shift,
    "grid_sample": _warped,
    "space to depth": _space_to_depth,
    "pixel shuffle": lambda m, x: F.pixel_shuffle(F.pixel_unshuffle(x, 2).roll(1, 1), 2),
    "channels-last slices": lambda m, x: _nearest(x.movedim(1, 3)[:, ::2, ::2].movedim(3, 1)),
    "channels-last pad": lambda m, x: _conv(
        m, F.pad(x.movedim(1, 3), (0, 0, 1, 1, 1, 1)).movedim(3, 1)
    ),
    "windows": lambda m, x: _nearest(x.unfold(2, 2, 2).unfold(3, 2, 2).amax((4, 5))),
    "repeat": lambda m, x: _down(m, x).repeat_interleave(2, 2).repeat_interleave(2, 3),
    "adaptive": lambda m, x: _nearest(F.adaptive_max_pool2d(x, [n // 2 for n in x.shape[2:]])),
    "shrink": lambda m, x: _nearest(F.interpolate(x, None, 0.5, "bicubic", antialias=True)),
    "fraction": lambda m, x: F.interpolate(
        F.interpolate(x, None, 1.5, "bilinear"), x.shape[2:], mode="bilinear"
    ),
    "corners": lambda m, x: F.interpolate(_down(m, x), None, 2, "bilinear", True),
    "transposed": lambda m, x: _up(m, _down(m, _down(m, x).mT).mT).repeat(1, 1, 2, 2),
    "flipped": lambda m, x: _up(m, _down(m, x).flip(3)).flip(3),
    "one sample": lambda m, x: torch.stack([_conv(m, x[n], padding=1) for n in range(2)]),
    "differences": lambda m, x: torch.gradient(x, dim=3)[0] + x.diff(prepend=x[..., :1]),
    "mask": lambda m, x: _nearest(x[:, :, torch.arange(x.shape[2]) % 2 == 0], (2, 1)),
    "lp pool": lambda m, x: _nearest(F.lp_pool2d(x, 2, 2)),
}
PARTS = COVERED | UNCOVERED


class _Recomputed(torch.autograd.Function):
    """Checkpointing as models write it for themselves."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x).clone()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.function(x).backward(grad)
        return None, x.grad


def _offloaded(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return checkpoint(function, x, use_reentrant=False)


def _selective(function, x):
    kept = [torch.ops.fastequi.conv2d.default, torch.ops.aten.mul.Tensor]
    contexts = partial(create_selective_checkpoint_contexts, kept)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def _checkpoints(outer, inner):
    def nested(function, x):
        return checkpoint(
            lambda x: checkpoint(function, 1 * x, use_reentrant=inner), x, use_reentrant=outer
        )

    return nested


CHECKPOINTS = {
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "hooks": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "own": _Recomputed.apply,
    "selective": _selective,
    "offloaded": _offloaded,
    **{f"nested {a} {b}": _checkpoints(a, b) for a in (False, True) for b in (False, True)},
}


class Part(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.weight = nn.Parameter(torch.randn(CHANNELS, CHANNELS, 3, 3) / 6)
        self.bias = nn.Parameter(torch.randn(CHANNELS))
        self.layer = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.down = nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1)
        self.up = nn.ConvTranspose2d(CHANNELS, CHANNELS, 4, 2, 1)

    def forward(self, x):
        return PARTS[self.name](self, x)


class Model(nn.Module):
    """The parts in a row. With `has_stride`, they work between a stride and its transpose."""

    def __init__(self, names, has_stride=True):
        super().__init__()
        self.parts, self.ends = nn.Sequential(*map(Part, names)), Part("layer")
        self.has_stride, self.checkpoint = has_stride, None

    def encode(self, x):
        return _down(self.ends, x) if self.has_stride else x

    def decode(self, z):
        for part in self.parts:
            z = PARTS[part.name](part, z) if len(self.parts) % 2 else part(z)
        return _up(self.ends, z) if self.has_stride else z

    def forward(self, x):
        z = self.encode(x)
        return CHECKPOINTS[self.checkpoint](self.decode, z) if self.checkpoint else self.decode(z)

    def predict(self, x):
        return self.decode(self.encode(x))


def on_torus(model, x):
    """What circular padding means: each step gives the middle of its result for a tiled image."""
    ends = [partial(step, model.ends) for step in (_down, _up) if model.has_stride]
    for step in (*ends[:1], *model.parts, *ends[1:]):
        x = step(x.repeat(1, 1, 3, 3)).chunk(3, 2)[1].chunk(3, 3)[1]
    return x
