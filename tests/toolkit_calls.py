"""One call of each of the toolkit's functions, on an image of 12x18 with three channels."""

import numpy as np
from support import noise

import fastequi as fe

_WEIGHT = noise(np.random.default_rng(0), (6, 9, 2, 3, 3, 3))


def _down_and_up(x, **keywords):
    y, phase = fe.polyphase_downsample2d(x, (2, 3), **keywords)
    return fe.polyphase_upsample2d(y, phase, (2, 3), **keywords)


CALLS = {
    "max": lambda x, **k: fe.max_pool2d(x, 3, 2, 1, **k),
    "circular max": lambda x, **k: fe.max_pool2d(x, (2, 5), 1, padding_mode="circular", **k),
    "average": lambda x, **k: fe.avg_pool2d(x, (3, 4), 2, padding_mode="constant", fill=0.5, **k),
    "blur": fe.blur_pool2d,
    "global average": fe.global_avg_pool2d,
    "global max": fe.global_max_pool2d,
    "translate": lambda x, **k: fe.translate(x, (-5, 2**35 + 1), **k),
    "translate and fill": lambda x, **k: fe.translate(
        x, (7, -2), ("constant", "reflect"), fill=3, **k
    ),
    "phase": lambda x, **k: fe.polyphase_downsample2d(x, **k)[1],
    "given phase": lambda x, **k: fe.polyphase_downsample2d(x, 2, (1, 0), **k)[0],
    "down and up": _down_and_up,
    "locally connected": lambda x, **k: fe.locally_connected2d(x, _WEIGHT, [1, 2], 2, 1, **k),
}
