"""Plans for the GPU. Nothing here touches CUDA until it is asked for; `work` shows the way in."""


def cuda_available() -> bool:
    """Whether `device="cuda"` would work: the `cuda` extra is installed and finds a GPU."""
    from . import driver

    try:
        driver.gpu(None)
    except RuntimeError:
        return False
    return True
