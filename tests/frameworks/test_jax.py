"""Batches on JAX's devices."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tiercache
from tests.frameworks.examples import run_example
from tests.loader.helpers import eventually
from tests.ports import own_port
from tiercache import decoders
from tiercache_adapters.jax import Loader


@pytest.fixture
def rows():
    return NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))


def test_the_example(images, images_url):
    made = run_example("frameworks.md", "JAX", {"s3://bucket/train/": images_url})
    decode = decoders.Image(32)
    assert float(made["total"]) == pytest.approx(sum(decode(sample["image"]).mean() for sample in images), rel=1e-4)


def test_arrays_go_to_the_device_and_the_rest_stays(images):
    device = jax.devices()[2]
    batch = next(iter(Loader(images, 4, device=device, decode={"image": decoders.Image(8)})))
    assert [batch[name].devices() for name in ("image", "label", "__valid__")] == [{device}] * 3
    assert (batch["image"].shape, batch["image"].dtype) == ((4, 3, 8, 8), np.uint8)
    assert batch["__key__"] == images.keys[:4]
    np.testing.assert_array_equal(batch["__index__"], np.arange(4), strict=True)


def test_the_default_device_is_that_of_the_thread_that_made_it(windows):
    with jax.default_device(jax.devices()[1]):
        loader = Loader(windows, 4)
    assert next(iter(loader))["tokens"].devices() == {jax.devices()[1]}
    assert next(iter(Loader(windows, 4, device="cpu")))["tokens"].devices() == {jax.devices()[0]}


def test_with_no_device_named_a_batch_goes_to_the_models(windows):
    weights = jax.device_put(np.ones(4), jax.devices()[3])
    assert (next(iter(Loader(windows, 2)))["tokens"] @ weights).tolist() == [6, 22]


def test_a_batch_may_be_donated_and_may_hold_a_single_number(windows):
    def collate(samples):
        return {"tokens": np.stack([sample["tokens"] for sample in samples]), "count": np.array(len(samples))}

    step = jax.jit(lambda tokens, count: tokens + count, donate_argnums=0)
    loader = Loader(windows, 10, collate=collate, device="cpu")
    assert np.ravel([step(batch["tokens"], batch["count"]) for batch in loader]).tolist() == list(range(10, 210))


def test_later_batches_are_on_the_device_before_they_are_asked_for(windows):
    with Loader(windows, 7, transform=lambda sample: {"row": sample["tokens"][:3]}) as loader:
        batches = iter(loader)
        first = next(batches)
        eventually(lambda: sum(array.shape == first["row"].shape for array in jax.live_arrays()) >= 3)
        assert loader.state_dict()["position"] == 7


def test_a_sharding_splits_rows_and_pads_the_last_batch(windows, rows):
    batches = list(Loader(windows, 8, device=rows))
    for batch in batches:
        assert [shard.data.shape for shard in batch["tokens"].addressable_shards] == [(2, 4)] * 4
        assert np.asarray(batch["tokens"])[:, 0].tolist() == (4 * batch["__index__"]).tolist()
    assert batches[-1]["__valid__"].tolist() == [True] * 2 + [False] * 6
    assert [index for b in batches for index in b["__index__"][np.asarray(b["__valid__"])]] == list(range(50))


def test_a_sharding_pads_a_buckets_last_batch_only_to_a_size_that_is_in_use(windows, rows):
    batches = list(Loader(windows, {0: 4, 1: 16}, buckets=np.arange(50) % 2, device=rows))
    assert sorted(len(batch["tokens"]) for batch in batches) == [4] * 7 + [16] * 2


def test_tuples_keep_their_flags_and_lists_are_padded_too(images, rows):
    *_, last = Loader(images, 8, device=rows, transform=lambda sample: (sample["__key__"], sample["label"]))
    keys, labels = last
    assert keys == images.keys[24:] + images.keys[25:] * 6
    assert labels.sharding == last["__valid__"].sharding == rows


def test_a_batch_that_the_devices_cannot_share_is_refused(windows, rows):
    with pytest.raises(tiercache.ConfigError, match=r"'tokens' of shape \(6, 4\).*divides batch_size"):
        next(iter(Loader(windows, 6, device=rows)))


@pytest.mark.parametrize("device", ["abacus", 0])
def test_an_unknown_device_is_refused(windows, device):
    with pytest.raises(tiercache.ConfigError, match="device cannot be"):
        Loader(windows, 4, device=device)


def test_an_integer_that_would_wrap_is_refused(windows):
    with pytest.raises(tiercache.SampleError, match=r"'id' holds 4294967296.*jax_enable_x64"):
        next(iter(Loader(windows, 4, transform=lambda sample: {"id": 1 << 32})))


def test_processes_are_ranks_and_make_global_arrays(windows, tmp_path):
    windows.save(tmp_path / "manifest")
    port = own_port()
    command = [sys.executable, "-m", "tests.frameworks.jax_process", tmp_path / "manifest", f"127.0.0.1:{port}"]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root, stdout=subprocess.PIPE) for rank in range(2)]
    try:
        results = [json.loads(process.communicate(timeout=150)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert sorted(results[0]["indices"] + results[1]["indices"]) == list(range(50))
    for result in results:
        assert result["shapes"] == [[16, 4]] * 4
        assert result["total"] == sum(range(200))
        assert "different manifests or loader settings (seed)" in result["mismatch"]
        assert "give the same rank" in result["replicated"]


def test_the_consumers_own_settings_change_no_batch(node, store, prefix):
    """Warm batches may be made on the consumer's thread."""
    store.put(prefix + "all.bin", np.ones(3 << 20, np.int64).tobytes())
    data = node.dataset(prefix, "tokens", dtype="int64", seq_len=512)
    with Loader(data, 256, device=jax.devices()[0]) as loader, jax.enable_x64(True):
        dtypes = {str(batch["tokens"].dtype) for _ in range(6) for batch in loader}
        assert loader.report()["lookahead_bytes"] == 0
    assert dtypes == {"int32"}


def test_a_batch_of_tuples_is_a_pytree(windows):
    batch = next(iter(Loader(windows, 4, transform=lambda sample: (sample["tokens"], 1))))
    assert jax.jit(lambda batch: (batch[1] * batch["__valid__"]).sum())(batch) == 4
