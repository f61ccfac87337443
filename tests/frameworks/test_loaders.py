"""Every framework's loader has the same order, ranks, resume and accounting."""

import importlib
import itertools
import json

import numpy as np
import pytest

import tiercache
from tests.samples import put_files
from tiercache_adapters import numpy as neutral


class Plain:
    """A loader, as its framework's training loop uses it."""

    def __init__(self, name, data, batch_size, **options):
        self.loader = importlib.import_module(f"tiercache_adapters.{name}").Loader(data, batch_size, **options)
        self.batch_size = batch_size

    def batches(self):
        return iter(self.loader)

    def one_pass(self):
        """Each batch's indices and flags."""
        for batch in self.batches():
            yield np.asarray(batch["__index__"]).tolist(), np.asarray(batch["__valid__"]).tolist()

    def state(self, step):
        return self.loader.state_dict()


class Grain(Plain):
    def batches(self):
        from grain.experimental import ThreadPrefetchIterDataset

        self.iterator = iter(ThreadPrefetchIterDataset(self.loader.to_dataset(), prefetch_buffer_size=2))
        return self.iterator

    def state(self, step):
        return self.iterator.get_state()


class TensorFlow(Plain):
    dataset = None

    def batches(self):
        if self.dataset is None:
            import tensorflow as tf

            spec = {"__index__": tf.TensorSpec([None], tf.int64), "__valid__": tf.TensorSpec([None], tf.bool)}
            self.dataset = self.loader.to_dataset({name: name for name in spec}, spec=spec).prefetch(2)
        return iter(self.dataset)

    def state(self, step):
        return self.loader.state_dict(step)


class Dali(TensorFlow):
    pipeline = None

    def batches(self):
        from nvidia.dali import pipeline_def

        if self.pipeline is None:
            define = pipeline_def(batch_size=self.batch_size, num_threads=1, device_id=None)
            self.pipeline = define(lambda: tuple(self.loader.external_source("__index__", "__valid__")))()
        try:
            while True:
                indices, valid = self.pipeline.run()
                yield {"__index__": indices.as_array(), "__valid__": valid.as_array()}
        except StopIteration:
            self.pipeline.reset()


KINDS = {"numpy": Plain, "torch": Plain, "jax": Plain, "grain": Grain, "tensorflow": TensorFlow, "dali": Dali}


@pytest.fixture(params=KINDS)
def make(request):
    made = []

    def make(data, batch_size, **options):
        made.append(KINDS[request.param](request.param, data, batch_size, shuffle=True, seed=5, **options))
        return made[-1]

    yield make
    for one in made:
        one.loader.close()


def expected(data, batch_size, passes, **options):
    with neutral.Loader(data, batch_size, shuffle=True, seed=5, **options) as loader:
        return [(b["__index__"].tolist(), b["__valid__"].tolist()) for _ in range(passes) for b in loader]


def stream(one):
    """Pass after pass."""
    return itertools.chain.from_iterable(one.one_pass() for _ in range(4))


def test_epochs_differ_and_ranks_are_the_neutral_loaders(make, windows):
    options = {"rank": 2, "world_size": 3}
    one = make(windows, 4, **options)
    first, second = list(one.one_pass()), list(one.one_pass())
    assert first != second
    assert first + second == expected(windows, 4, 2, **options)


def test_weights_and_buckets_give_the_neutral_loaders_batches(make, windows):
    options = {"weights": 1 + np.arange(50) % 3, "buckets": np.arange(50) % 2}
    one = make(windows, {0: 4, 1: 8}, **options)
    one.batch_size = 8
    assert list(one.one_pass()) == expected(windows, {0: 4, 1: 8}, 1, **options)


@pytest.mark.parametrize("steps", [None, 9], ids=["epochs", "steps"])
def test_a_run_that_is_resumed_again_and_again_is_unbroken(make, windows, steps):
    """An epoch has 5 batches. It stops within one, at its end, within the next, and at the end of the steps."""
    seen, state = [], None
    for count in (2, 3, 1, 3, 4):
        one = make(windows, 12, steps=steps)
        if state:
            one.loader.load_state_dict(state)
        batches = stream(one)
        seen += itertools.islice(batches, count)
        state = json.loads(json.dumps(one.state(len(seen))))
        if steps and len(seen) == steps:
            assert state["steps_done"] == steps
            break
    assert seen == expected(windows, 12, 3, steps=steps)[: len(seen)]
    assert len(seen) == (steps or 13)


def test_a_state_resumes_on_other_ranks(make, windows):
    whole = expected(windows, 12, 1, drop_last=True)
    one = make(windows, 12, drop_last=True)
    batches = one.one_pass()
    next(batches)
    halves = [make(windows, 6, drop_last=True, rank=rank, world_size=2) for rank in range(2)]
    for half in halves:
        half.loader.load_state_dict(one.state(1))
    joined = [sorted(a[0] + b[0]) for a, b in zip(*(list(half.one_pass()) for half in halves), strict=True)]
    assert joined == [sorted(indices) for indices, _ in whole[1:]]


def test_the_report_equals_the_stores_log_and_the_second_epoch_is_free(make, node, store, prefix):
    put_files(store, prefix, 40, 500)
    one = make(tiercache.dataset(prefix, format="files"), 8)
    store.clear_log()
    assert len(list(one.one_pass())) == 5
    report = one.loader.report()
    assert (report["samples"], report["requests"], report["fetched_bytes"]) == (40, 40, 20_000)
    assert len(list(one.one_pass())) == 5
    assert (store.totals()["get"], store.totals()["bytes"]) == (40, 20_000)


@pytest.mark.parametrize("name", ["tensorflow", "dali"])
def test_a_step_that_was_not_reached_has_no_state(name, windows):
    with pytest.raises(tiercache.StateError, match="has not come to step 3 of epoch 1"):
        Plain(name, windows, 12).loader.state_dict(3, 1)
