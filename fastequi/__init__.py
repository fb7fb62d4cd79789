"""Fast convolution on Numba, translation equivariant to the last bit."""

import importlib
from typing import TYPE_CHECKING, Any

from . import reference
from .api.convolution import conv1d, conv2d, conv3d
from .api.gradients import (
    conv1d_weight_grad,
    conv2d_weight_grad,
    conv3d_weight_grad,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from .api.layer import Conv1d, Conv2d, Conv3d
from .api.local import locally_connected2d
from .api.plan import Plan
from .api.pooling import avg_pool2d, blur_pool2d, global_avg_pool2d, global_max_pool2d, max_pool2d
from .api.sampling import polyphase_downsample2d, polyphase_upsample2d
from .api.translation import translate
from .cpu.engine.threads import get_num_threads, set_num_threads
from .cuda import cuda_available

__version__ = "0.1.0"
__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Plan",
    "avg_pool2d",
    "blur_pool2d",
    "check_equivariance",
    "conv1d",
    "conv1d_weight_grad",
    "conv2d",
    "conv2d_weight_grad",
    "conv3d",
    "conv3d_weight_grad",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cuda_available",
    "get_num_threads",
    "global_avg_pool2d",
    "global_max_pool2d",
    "locally_connected2d",
    "max_pool2d",
    "polyphase_downsample2d",
    "polyphase_upsample2d",
    "reference",
    "set_num_threads",
    "translate",
]

if TYPE_CHECKING:
    from .checker.check import check_equivariance
else:  # these load on first use, which keeps `import fastequi` quick

    def __getattr__(name: str) -> Any:
        if name == "ndimage":
            return importlib.import_module(".ndimage", __name__)
        if name != "check_equivariance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .checker.check import check_equivariance

        return check_equivariance


def __dir__() -> list[str]:
    return __all__
