"""Plans for the GPU. Nothing here touches CUDA until it is asked for."""


def cuda_available() -> bool:
    """Whether `device="cuda"` would work: numba-cuda is installed and finds a GPU."""
    from numba import cuda

    return getattr(cuda, "implementation", None) == "NVIDIA" and bool(cuda.is_available())
