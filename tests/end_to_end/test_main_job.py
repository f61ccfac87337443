"""The README's job, with no framework and no extra, so that CI can run it on every build of Python."""

import io

import numpy as np
import pytest
from PIL import Image

import tiercache
from tests.samples import image_of
from tiercache import decoders
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("real_launcher")


def negative(sample):
    return sample | {"image": 255 - sample["image"]}


@pytest.mark.parametrize("processes", [0, 2])
def test_a_job_outlives_a_killed_daemon_and_a_restart_keeps_its_data(make_node, store, prefix, processes):
    """RAM holds less than the data, so later epochs read the disk tier."""
    files = {f"{'ab'[n % 2]}/{n:02d}.jpg": image_of(n) + bytes(40_000) for n in range(48)}
    store.put_many({prefix + key: data for key, data in files.items()})
    node = make_node(ram_limit="1MiB", fetch_processes=processes)
    data, decode = tiercache.dataset(prefix, format="imagefolder"), {"image": decoders.Image(None)}

    def check_epoch(loader, interruption):
        seen = []
        for batch in loader:
            if not seen:
                interruption()
            for key, image, label in zip(batch["__key__"], batch["image"], batch["label"], strict=True):
                expected = np.asarray(Image.open(io.BytesIO(files[key])), float).transpose(2, 0, 1)
                assert np.abs(255 - expected - image).mean() < 1
                assert data.classes[label] == key[0]
                seen.append(key)
        assert sorted(seen) == sorted(files)

    with Loader(data, 8, shuffle=True, decode=decode, transform=negative, processes=processes) as loader:
        check_epoch(loader, node.kill)
        check_epoch(loader, lambda: None)
    node.stop()
    store.clear_log()
    with Loader(data, 8, shuffle=True, decode=decode, transform=negative, processes=processes) as loader:
        check_epoch(loader, lambda: None)
        assert loader.report()["disk_hit_rate"] > 0
    assert store.totals()["get"] == 0
    assert node.status()["version"] == tiercache.__version__
