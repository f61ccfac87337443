"""The order of a mix, with no store."""

import hashlib
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest

import tiercache
from tests.order.jobs import Job, Sharded, by_source, ids, random_dataset
from tiercache._base.ranges import ints, scaled

SHUFFLES = (True, "full")


def random_mix(rng):
    parts = [(random_dataset(rng, name), rng.uniform(0.2, 1)) for name in "abcd"[: rng.integers(1, 5)]]
    leaves = [data for data, _ in parts]
    if rng.random() < 0.3:
        parts = [(tiercache.mix(parts[:2]), 1), *parts[2:]]
    return tiercache.mix(parts), leaves


def forty(samples=10_000, **options):
    weights = np.append(0.3, np.geomspace(0.06, 0.004, 39))
    weights[1:-1] *= (0.7 - 0.004) / weights[1:-1].sum()
    sources = {f"s{n}": Sharded(f"s{n}", dict.fromkeys(range(10), samples // 10), 4096, **options) for n in range(40)}
    return tiercache.mix({name: (data, w) for (name, data), w in zip(sources.items(), weights, strict=True)}), weights


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_every_source_is_read_in_whole_passes_across_epochs(shuffle):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        data, leaves = random_mix(rng)
        job = Job(data, max(int(rng.choice([1, 7, 96])), len(data) // 300), shuffle, seed=seed, drop_last=seed % 3 == 0)
        found = by_source(job.samples(min(job.order.steps * 5 // 2, 400)))
        for leaf in leaves:
            drawn = found[leaf.name]
            passes = [drawn[first : first + len(leaf)] for first in range(0, len(drawn), len(leaf))]
            assert all(len(set(one)) == len(one) for one in passes), seed
            assert len(leaf) < 40 or len(passes) < 3 or passes[0] != passes[1], seed


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_job_gets_the_batches_of_one_rank_and_resumes_anywhere(shuffle):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        (data, _), world_size = random_mix(rng), int(rng.integers(2, 5))
        size = world_size * max(int(rng.choice([1, 7, 33])), len(data) // 100)
        options = {"shuffle": shuffle, "seed": seed, "drop_last": seed % 3 == 0}
        alone, first = Job(data, size, **options), Job(data, size, **options)
        expected = alone.batches(min(2 * alone.order.steps, 90))
        made = first.batches(int(rng.choice([alone.order.steps, rng.integers(90)])) % (len(expected) + 1))
        job = Job(data, size, world_size=world_size, node_size=int(rng.integers(1, 4)), **options).load(first.state())
        assert made + job.batches(len(expected) - len(made)) == expected, seed
        assert job.state() == alone.state(), seed


@pytest.mark.parametrize("whole", [False, True], ids=["tokens", "row groups"])
def test_forty_weights_hold_over_any_200_steps(whole):
    data, weights = forty(whole=whole)
    job = Job(data, 256)
    job.schedules[0].advance(0 if whole else job.order.steps - 100)
    counts = Counter(name for name, _ in job.samples(200))
    assert np.abs(ints([counts[f"s{n}"] for n in range(40)]) / (200 * 256 * weights) - 1).max() < 0.02


def test_a_pass_uses_up_each_run_within_its_window_and_on_one_node():
    data = tiercache.mix([(Sharded(name, {0: 4000}, 250_000), w) for name, w in zip("abc", (6, 3, 1), strict=True)])
    job, readers = Job(data, 256, world_size=4, node_size=2), []
    for schedule in job.schedules[::2]:
        runs = set()
        for block in schedule.order.blocks(0, whole_node=True):
            assert (block.runs[2] >= block.step + np.arange(len(block))[:, None]).all()
            firsts, lasts = block.run_ends()
            bounds = [ids(data, row) for row in (firsts, block.indices.reshape(-1), lasts)]
            assert all(first <= sample <= last for first, sample, last in zip(*bounds, strict=True))
            runs |= set(zip(bounds[0], bounds[2], strict=True))
        readers.append({(name, n) for (name, first), (_, last) in runs for n in range(first, last + 1)})
    for name in "abc":
        assert sum(sample[0] == name for reader in readers for sample in reader) <= 1.1 * 4000
    assert job.order.window_bytes < 0.6 * (512 << 20)


def test_a_trillion_samples_resume_late():
    parts = [(Sharded(name, dict.fromkeys(range(100), 10**8), 8, True), w) for name, w in (("a", 1), ("b", 0.0101))]
    data = tiercache.mix(parts)
    job = Job(data, 1024, "full")
    job.schedules[0].advance(job.order.steps - 5)
    counts = Counter(name for name, _ in Job(data, 1024, "full").load(job.state()).samples(10))
    assert counts["b"] == pytest.approx(counts.total() / 100, abs=2)


def test_scaling_is_exact_past_64_bits():
    rng = np.random.default_rng(0)
    for over in rng.integers(1, 1 << 48, 50).tolist():
        values, times = rng.integers(0, 1 << 48, 50), int(rng.integers(over + 1))
        assert scaled(values, times, over, -1).tolist() == [(value * times - 1) // over for value in values.tolist()]


def test_a_pickled_schedule_goes_on():
    job = Job(random_mix(np.random.default_rng(1))[0], 16)
    job.batches(job.order.steps + 2)
    assert pickle.loads(pickle.dumps(job)).batches(5) == job.batches(5)


def test_golden_vectors():
    """Saved states depend on these. A different order needs a new order version."""
    small, large = Sharded("a", {0: 70, 1: 200}), Sharded("b", {0: 3000, 1: 2500}, 300_000)
    data = tiercache.mix([(small, 1), (large, 3), (Sharded("c", {0: 500}, 2 << 20), 1)])
    digests = []
    for shuffle in SHUFFLES:
        job = Job(data, 96, shuffle, 4, 2, seed=7)
        made = job.by_rank(100)
        changed = Job(tiercache.mix([(small, 1), (large, 1)]), 160, shuffle, seed=7).load(job.state(), strict=False)
        alone = Job(large, 50, shuffle, seed=7).load(changed.state(), strict=False)
        made += [changed.by_rank(30), alone.by_rank(30)]
        digests.append(hashlib.sha256(repr(list(itertools.chain(made))).encode()).hexdigest()[:12])
    assert digests == ["21e5c09af210", "ea102b9c12c3"]
