"""The orders of `weights=` and `buckets=`, with no store."""

import hashlib
import itertools
from collections import Counter

import numpy as np
import pytest

from tests.order.jobs import Job, Sharded, random_dataset
from tiercache import ConfigError, StateError

SHUFFLES = (False, True, "full")
DATA = Sharded("a", {0: 300, 1: 700})
LABELS = (np.arange(1000) >= 900) * 1 + (np.arange(1000) >= 990)
BALANCED = 1 / np.bincount(LABELS)[LABELS]


def flat(batches):
    return list(itertools.chain(*batches))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_job_gets_the_batches_of_one_rank_and_resumes_anywhere(shuffle):
    for seed in range(9):
        rng = np.random.default_rng(seed)
        data, world_size = random_dataset(rng, "a"), int(rng.integers(2, 5))
        size, options = world_size * max(int(rng.choice([1, 7])), len(data) // 100), {"seed": seed, "shuffle": shuffle}
        if seed % 3:
            options["buckets"] = buckets = rng.integers(0, 4, len(data))
            size = {bucket: size * (1 + bucket % 2) for bucket in range(4)}
        if seed % 3 < 2:
            options["weights"] = rng.choice([0, 1, 1, 5], len(data)) + (np.arange(len(data)) == 0)
        options["drop_last"] = seed > 5
        alone, first = Job(data, size, **options), Job(data, size, **options)
        steps = alone.order.steps
        expected, made = alone.batches(2 * steps), first.batches(int(rng.choice([steps, rng.integers(2 * steps + 1)])))
        job = Job(data, size, world_size=world_size, node_size=int(rng.integers(1, 4)), **options).load(first.state())
        assert made + job.batches(2 * steps - len(made)) == expected, seed
        assert job.state() == alone.state(), seed
        assert sum(map(len, expected)) == 2 * alone.order.samples, seed
        if seed % 3:
            assert all(len(set(buckets[batch])) == 1 and len(batch) <= size[buckets[batch[0]]] for batch in expected)
        if "weights" in options:
            assert options["weights"][flat(expected)].all(), seed
        elif not options["drop_last"]:
            assert sorted(flat(expected[steps:])) == list(range(len(data))), seed


@pytest.mark.parametrize("sample_bytes", [100, 100_000, 2 << 20])
def test_weights_balance_sorted_classes_in_each_epoch_and_reach_every_sample(sample_bytes):
    job = Job(Sharded("a", DATA.counts, sample_bytes), 100, False, weights=BALANCED)
    epochs = [job.batches(10) for _ in range(5)]
    for batches in epochs:
        assert np.abs(np.bincount(LABELS[flat(batches)]) - 1000 / 3).max() <= 1
        assert set(Counter(index for index in flat(batches) if index >= 990).values()) <= {33, 34}
        assert all(np.bincount(LABELS[batch], minlength=3).min() > 20 for batch in batches)
    assert set(flat(flat(epochs))) == set(range(1000))


def test_copies_of_a_sample_differ_in_their_repeats():
    blocks = list(Job(DATA, 100, weights=BALANCED).order.blocks(0))
    assert len({pair for block in blocks for pair in zip(block.indices.flat, block.repeats.flat, strict=True)}) == 1000


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"weights": BALANCED}, (96, 160)),
        ({"buckets": LABELS}, (96, 160)),
        ({"buckets": LABELS}, (8, {0: 50, 1: 4, 2: 2})),
    ],
)
def test_another_batch_takes_the_rest_of_the_epoch(options, sizes):
    first = Job(DATA, sizes[0], **options)
    before = first.batches(3)
    with pytest.raises(StateError, match=r"global batch.*strict=False"):
        Job(DATA, sizes[1], **options).load(first.state())
    job = Job(DATA, sizes[1], **options).load(first.state(), strict=False)
    before += job.batches(2)
    job = Job(DATA, sizes[1], world_size=2, **options).load(job.state())
    assert sorted(flat(before + job.batches())) == sorted(flat(Job(DATA, 10, **options).batches()))
    assert Job(DATA, sizes[0], **options).load(job.state(), strict=False).batches() == []


@pytest.mark.parametrize("options", [{}, {"weights": BALANCED**0.5}, {"buckets": LABELS}])
def test_other_sampling_is_taken_only_between_epochs(options):
    first = Job(DATA, 100, weights=BALANCED)
    first.batches(3)
    with pytest.raises(StateError, match="within an epoch of other weights"):
        Job(DATA, 100, **options).load(first.state(), strict=False)
    first.batches()
    with pytest.raises(StateError, match=r"other weights.*strict=False"):
        Job(DATA, 100, **options).load(first.state())
    usual = Job(DATA, 100, **options)
    usual.batches()
    assert Job(DATA, 100, **options).load(first.state(), strict=False).batches(5) == usual.batches(5)


@pytest.mark.parametrize("buckets", [["wide", "tall"] * 500, [(2, 3), (3, 2)] * 500, [0.75, 1.5] * 500])
def test_a_bucket_is_a_string_a_tuple_or_a_number(buckets):
    batches = Job(DATA, {buckets[0]: 50, buckets[1]: 125}, buckets=buckets).batches()
    assert Counter((batch[0] % 2, len(batch)) for batch in batches) == {(0, 50): 10, (1, 125): 4}


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (8, {"weights": [1] * 999}, "weights has length 999, but the dataset has 1000"),
        (8, {"buckets": [1] * 1001}, "buckets has length 1001"),
        (8, {"weights": [1] * 999 + [-1]}, r"weights\[999\] cannot be -1"),
        (8, {"weights": [None] + [1] * 999}, r"weights\[0\] cannot be nan"),
        (8, {"weights": [0] * 1000}, "no positive weight"),
        (8, {"weights": ["a"] * 1000}, "weights must be"),
        (8, {"weights": np.ones((1000, 2))}, "shape"),
        (8, {"weights": 3}, "cannot be a int"),
        (8, {"buckets": {0: 1}}, "cannot be a dict"),
        (8, {"buckets": [None, 1] * 500}, "no None or NaN"),
        (8, {"buckets": [np.nan, 1] * 500}, "no None or NaN"),
        ({0: 8}, {}, "pass buckets too"),
        ({0: 8, 1: 8}, {"buckets": LABELS}, "no size for the bucket 2"),
        ({0: 8, 1: 0, 2: 1}, {"buckets": LABELS}, r"batch_size\[1\] cannot be 0"),
    ],
)
def test_bad_arguments_are_refused(size, options, message):
    with pytest.raises(ConfigError, match=message):
        Job(DATA, size, **options)


def test_golden_vectors():
    """Saved states depend on these. A different order needs a new order version."""
    choices = [{"weights": BALANCED}, {"buckets": LABELS}, {"weights": BALANCED, "buckets": LABELS % 2}]
    made = [Job(DATA, 96, world_size=4, node_size=2, seed=7, **options).by_rank(15) for options in choices]
    assert [hashlib.sha256(repr(one).encode()).hexdigest()[:12] for one in made] == [
        "4deb0fdfc7a6",
        "81cc8eee4f95",
        "56e8cbefbd08",
    ]
