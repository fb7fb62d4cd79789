"""Plans for the GPU. Nothing here touches CUDA until it is asked for; `work` shows the way in."""


def cuda_available() -> bool:
    """Whether `device="cuda"` would work: the current GPU answers, and a kernel compiles for it."""
    return missing() is None


def missing() -> str | None:
    """What keeps the current GPU from working, if anything."""
    from . import driver

    try:
        gpu = driver.gpu(None)
        with gpu.outside_capture():
            gpu.finish(gpu.private_stream)  # which fails if any kernel has broken the context
    except driver.FAILURES as error:
        return str(error)
    return None
