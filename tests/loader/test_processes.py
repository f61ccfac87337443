"""Worker processes give the batches that threads give."""

import os
import pickle
import random
import threading

import cv2
import numpy as np
import pytest
import torch

from tests.loader.helpers import Own, eventually
from tiercache import ConfigError, NotFoundError, SampleError, decoders
from tiercache._loader import report
from tiercache._loader.report import Tally, Totals, report_of
from tiercache_adapters import numpy
from tiercache_adapters.torch import Loader


def plain(value):
    """Comparable with ==, types and all."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return [(name, plain(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value], plain(getattr(value, "flags", None))
    return value


def passes(data, batch_size, processes, kind=Loader, **options):
    with kind(data, batch_size, processes=processes, **options) as loader:
        return [plain(batch) for _ in range(2) for batch in loader]


def error_of(data, processes, **options):
    with Loader(data, 4, processes=processes, **options) as loader, pytest.raises(BaseException) as caught:  # noqa: PT011
        list(loader)
    return caught.value


@pytest.mark.parametrize("kind", [Loader, numpy.Loader])
@pytest.mark.parametrize("transform", [None, lambda sample, rng: sample | {"noise": rng.random(3)}])
def test_augmented_images_are_the_same(images, kind, transform):
    decode = {"image": decoders.Image(8, crop="random", flip=True)}
    options = {"shuffle": True, "seed": 3, "decode": decode, "transform": transform}
    assert passes(images, 7, 2, kind, **options) == passes(images, 7, 0, kind, **options)


def test_an_own_dataset_reads_in_the_workers_and_is_reported(files, prefix):
    class Local(Own):
        def __getitem__(self, index):
            return super().__getitem__(index)["data"], os.getpid()

    with Loader(Local(prefix), 8, processes=2, job="named") as loader:
        batches = list(loader)
        assert loader.report()["decode_threads"] == 2
        eventually(lambda: loader.report()["served_bytes"] == 5000)
    assert [data for batch in batches for data in batch[0]] == [sample["data"] for sample in files]
    pids = {pid for batch in batches for pid in batch[1].tolist()}
    assert len(pids) == 2
    assert os.getpid() not in pids


def test_values_of_every_kind_cross_unchanged():
    big = torch.arange(40_000.0).reshape(200, 200)

    def transform(number):
        return {
            "view": big[number, ::50],
            "permuted": big[:2, :3].T + number,
            "half": big[number, :2].bfloat16(),
            "scalar": torch.tensor(number),
            "empty": torch.empty(0, 2),
            "strided": np.arange(12, dtype=">i2").reshape(3, 4)[::-1, ::2],
            "large": bytes([number]) * 100_000,
            "nested": {"words": ["a"] * number, "none": None},
        }

    def collate(samples):
        samples[0]["permuted"] += 1
        samples[0]["strided"][0] = 7
        return samples

    for options in ({"transform": transform}, {"transform": transform, "collate": collate}):
        assert passes(range(5), 3, 1, **options) == passes(range(5), 3, 0, **options)


def test_tensors_use_no_shared_memory_and_no_descriptors():
    with Loader(range(600), 50, transform=lambda n: torch.full((4,), n), collate=list, processes=1) as loader:
        kept = [tensor for batch in loader for tensor in batch]
    assert [int(tensor[0]) for tensor in kept] == list(range(600))
    assert not any(tensor.is_shared() for tensor in kept)


def test_global_generators_follow_the_sample_and_resume():
    def transform(_):
        return np.array([random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()])

    def loader_of(processes, seed=0):
        return Loader(range(12), 4, steps=6, shuffle=True, seed=seed, transform=transform, processes=processes)

    with loader_of(1) as whole, loader_of(1, seed=1) as other:
        drawn = torch.cat(list(whole))
        assert len(torch.cat([drawn, *other]).unique()) == 2 * 24 * 3
    with loader_of(3) as first, loader_of(2) as second:
        start = next(iter(first))
        second.load_state_dict(first.state_dict())
        assert torch.equal(torch.cat([start, *second]), drawn)


def test_a_worker_has_one_thread_though_its_parent_has_used_many():
    def transform(_):
        cv2.GaussianBlur(np.zeros((600, 600), np.uint8), (5, 5), 0)
        return torch.ones(1 << 18).sum().item(), torch.get_num_threads(), cv2.getNumThreads()

    before = torch.get_num_threads(), cv2.getNumThreads()
    try:
        torch.set_num_threads(2)
        cv2.setNumThreads(2)
        transform(None)
        with Loader(range(1), 1, transform=transform, collate=list, processes=1) as loader:
            assert list(loader) == [[(1 << 18, 1, 1)]]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before[0])
        cv2.setNumThreads(0 if before[1] == 1 else before[1])


def test_skipping_is_the_same_even_for_a_whole_batch(files):
    bad = {files.keys[index] for index in (1, 8, 9, 10, 11, 49)}

    def transform(sample, rng):
        return {"size": len(sample["data"]) // (sample["__key__"] not in bad), "drawn": rng.random()}

    options = {"transform": transform, "on_error": "skip"}
    assert passes(files, 4, 2, **options) == passes(files, 4, 0, **options)


class StubbornError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


@pytest.mark.parametrize("error", [KeyError("label"), StubbornError("it", "bad"), ValueError(threading.Lock())])
def test_an_error_names_the_sample_and_has_the_workers_traceback(files, error):
    def fussy(sample):
        if sample["__key__"] == files.keys[5]:
            raise error
        return sample

    raised = error_of(files, 1, transform=fussy)
    assert isinstance(raised, SampleError)
    assert str(raised) == str(error_of(files, 0, transform=fussy))
    assert files.keys[5] in str(raised)
    assert "in fussy\n    raise error" in raised.__cause__.__notes__[0]


@pytest.mark.parametrize("error", [NotFoundError("it has gone"), SystemExit(3)])
def test_what_threads_do_not_skip_is_not_skipped(error):
    def transform(_):
        raise error

    raised = error_of(range(8), 1, transform=transform, on_error="skip")
    assert (type(raised), raised.args) == (type(error), error.args)


def test_a_result_that_does_not_pickle_is_explained():
    raised = error_of(range(8), 1, transform=lambda _: threading.Lock(), on_error="skip")
    assert isinstance(raised, ConfigError)
    assert "cannot pickle '_thread.lock'" in str(raised)


def test_a_loader_under_way_pickles():
    with Loader(range(8), 2, transform=float, processes=1) as loader:
        next(iter(loader))
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert plain(list(copy)) == plain(list(loader))


@pytest.mark.parametrize("processes", [-1, 1.5, True, "2", None])
def test_a_bad_count_is_refused(processes):
    with pytest.raises(ConfigError, match="processes cannot be"):
        Loader(range(8), 2, processes=processes)


@pytest.mark.parametrize(
    ("busy_seconds", "cpu_seconds", "cores", "processes", "advice"),
    [
        (40, 10, 4, 0, "pass processes=4"),
        (40, 38, 4, 0, "give the job more cores, use"),
        (40, 0.1, 4, 0, "give the job more cores, use"),
        (10, 10, 4, 0, "give the job more cores, use"),
        (20, 10, 1, 0, "give the job more cores, use"),
        (40, 10, 4, 2, "raise processes"),
    ],
)
def test_processes_are_advised_where_threads_share_a_core(
    monkeypatch, busy_seconds, cpu_seconds, cores, processes, advice
):
    monkeypatch.setattr(report, "core_share", lambda: cores)
    tally = Tally(seconds=10, _waits=[0, 0, 9, 0])
    totals = Totals(busy_seconds=busy_seconds, cpu_seconds=cpu_seconds)
    assert advice in report_of(tally, totals, 0, 4, processes, None).advice
