"""A real cluster filters an image that its workers cannot hold, and loses a worker on the way."""

import logging

import numpy as np
import pytest

from fastequi import Conv2d

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
zarr = pytest.importorskip("zarr")

SIDE, CHUNK = 20_000, 1024  # 1.6 GB, with a short last chunk
WORKER_BYTES = 400_000_000  # a quarter of that, of which the libraries take half


@pytest.fixture
def client(tmp_path):
    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health page, on any port
            n_workers=2,
            threads_per_worker=1,
            memory_limit=WORKER_BYTES,
            local_directory=tmp_path / "spill",
            silence_logs=logging.ERROR,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def create(path, shape):
    lz4 = zarr.codecs.BloscCodec(cname="lz4", shuffle="noshuffle")
    return zarr.create_array(path, shape=shape, chunks=(CHUNK, CHUNK), dtype="f4", compressors=lz4)


def test_zarr_to_zarr_with_a_worker_stopped_midway(client, tmp_path, rng):
    source, target = create(tmp_path / "x", (SIDE, SIDE)), create(tmp_path / "y", (SIDE, SIDE))
    # Rows repeat, out of step with the chunks, so that the files are small.
    band = rng.standard_normal((CHUNK, 67), np.float32).take(np.arange(SIDE) % 67, axis=1)
    for top in range(0, SIDE, CHUNK):
        source[top : top + CHUNK] = band[: SIDE - top] + np.float32(top / SIDE)
    weight = rng.standard_normal((5, 5))
    in_memory = Conv2d(weight, padding=(0, 2), padding_mode="reflect")
    in_memory(band)  # compiles once, for the workers too

    lazy = Conv2d(weight, padding_mode=("circular", "reflect"))(da.from_zarr(source))
    writes = client.compute(list(lazy.store(target, lock=False, compute=False).blocks.ravel()))
    for done, _ in enumerate(distributed.as_completed(writes, timeout=300)):
        if done == len(writes) // 3:
            psutil.Process(min(client.run(lambda: psutil.Process().pid).values())).kill()
            unfinished = sum(not write.done() for write in writes)
    client.gather(writes)
    assert unfinished > len(writes) // 3

    for top in range(0, SIDE, 3 * CHUNK):
        bottom = min(top + 3 * CHUNK, SIDE)
        above, below = (top - 2) % SIDE, bottom % SIDE
        rows = source[above : above + 2], source[top:bottom], source[below : below + 2]
        assert np.array_equal(target[top:bottom], in_memory(np.concatenate(rows)))
