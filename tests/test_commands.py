"""`python -m fastequi`, run as users run it."""

from support import output_of, run_python, start_python

import fastequi


def command(*arguments, **environment):
    return output_of(start_python("-m", "fastequi", *arguments, **environment))


def test_the_demonstration():
    output = " ".join(command().split())
    assert "With circular padding: equivariant:" in output
    assert "With zero padding: interior:" in output
    assert "stride 2: strided:" in output
    assert output.count("GFLOP/s") == 2


def test_info(tmp_path):
    lines = command("info", NUMBA_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=3).splitlines()
    facts = {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}
    assert facts["fastequi"] == fastequi.__version__
    assert facts["threads"].startswith("3 ") and facts["cache"].startswith(str(tmp_path))
    assert facts["GPU"].startswith("cuda:0") == fastequi.cuda_available()
    assert "numba" in facts["libraries"] and facts["CPU"]


def test_after_warmup_other_calls_compile_nothing():
    # The lock is also taken to load from the disk cache, so a full cache hides no gap.
    code = """
        import runpy, sys
        import numpy as np, fastequi
        from numba.core import event
        sys.argv[1:] = "warmup", "--dtype", "float32"
        runpy.run_module("fastequi", run_name="__main__")
        for channels, shape, options in [
            (1, (21, 21), {"padding_mode": "reflect"}),
            (1, (63, 63), {}),
            (1, (5, 5), {"dilation": 2, "activation": "relu"}),
            (1, (10, 1, 5, 5), {}),
            (40, (40, 1, 7, 7), {"groups": 40, "layout": "NHWC"}),
            (32, (100, 32, 3, 3), {"activation": "gelu"}),
            (32, (32, 32, 3, 3), {"exact": False}),
            (128, (256, 128, 1, 1), {"layout": "NHWC"}),
        ]:
            size = (2, 70, 90, channels) if "layout" in options else (2, channels, 70, 90)
            with event.install_recorder("numba:compiler_lock") as compiled:
                fastequi.conv2d(np.ones(size, "f4"), np.ones(shape), padding="same", **options)
            assert not compiled.buffer, (shape, options)
        x = np.ones((3, 16, 40, 50), "f4")
        with event.install_recorder("numba:compiler_lock") as compiled:
            fastequi.conv_transpose2d(x, np.ones((16, 16, 3, 3), "f4"), padding=1)
            fastequi.conv2d_weight_grad(x, (16, 16, 3, 3), x, padding=1)
            fastequi.global_avg_pool2d(fastequi.max_pool2d(fastequi.translate(x, (3, 4)), 2))
        assert not compiled.buffer
    """
    assert run_python(code).startswith("[ 1/")
