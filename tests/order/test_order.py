"""The order alone, with no store."""

import hashlib
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

from tiercache import ConfigError
from tiercache._base.ranges import ints
from tiercache._order.hashing import hash_of, permute
from tiercache._order.layout import Layout
from tiercache._order.order import Order
from tiercache._order.ranks import Ranks

SHUFFLES = (False, True, "full")
SHARDS = Layout.of_objects(ints([700, 0, 1, 2500, 333]), ints([70, 0, 1, 9, 33]) << 20, False)


def random_layout(rng):
    counts = rng.integers(0, rng.choice([3, 40, 400]), rng.integers(1, 9))
    counts[rng.integers(len(counts))] += 1
    if rng.random() < 0.25:
        return Layout.of_singles(int(counts.sum()), 1 << 30)
    return Layout.of_objects(counts, counts * int(rng.choice([100, 100_000, 20_000_000])), rng.random() < 0.2)


def job(layout, global_batch, world_size, node_size, shuffle, seed=0, drop_last=False):
    return [
        Order(layout, global_batch // world_size, shuffle, seed, drop_last, Ranks(rank, world_size, node))
        for first in range(0, world_size, node_size)
        for node in [range(first, min(first + node_size, world_size))]
        for rank in node
    ]


def batches(order, epoch=0, step=0, whole_node=False):
    blocks = order.blocks(epoch, step, whole_node)
    return [pair for block in blocks for pair in zip(block.indices.tolist(), block.valid.tolist(), strict=True)]


def global_batches(orders, epoch=0):
    steps = zip(*(batches(order, epoch) for order in orders), strict=True)
    return [sorted(index for pair in step for index in itertools.compress(*pair)) for step in steps]


def flat(order, epoch=0):
    return [index for batch, _ in batches(order, epoch) for index in batch]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_job_gets_each_sample_once_on_even_ranks_in_the_batches_of_one_rank(shuffle):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        layout, world_size, drop_last = random_layout(rng), int(rng.integers(1, 8)), rng.random() < 0.3
        size, epoch = world_size * int(rng.choice([1, 2, 7, 33])), int(rng.integers(3))
        orders = job(layout, size, world_size, int(rng.integers(1, world_size + 1)), shuffle, seed, drop_last)
        made = global_batches(orders, epoch)
        seen = [index for batch in made for index in batch]
        assert len(seen) == len(set(seen)) == layout.samples - drop_last * (layout.samples % size), seed
        assert set(seen) <= set(range(layout.samples)), seed
        assert made == global_batches(job(layout, size, 1, 1, shuffle, seed, drop_last), epoch), seed
        assert len(made) == orders[0].steps
        lengths = {tuple(len(batch) for batch, _ in batches(order, epoch)) for order in orders}
        assert [sum(shape) for shape in lengths] == [orders[0].samples], seed


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_seeking_equals_walking(shuffle):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        order = job(random_layout(rng), 3 * int(rng.choice([1, 4, 30])), 3, 2, shuffle, seed)[seed % 3]
        walked = batches(order, 2)
        for step in (int(rng.integers(order.steps)), order.steps - 1, order.steps):
            assert batches(order, 2, step) == walked[step:], seed


def test_a_long_epoch_is_a_permutation_across_blocks_and_windows():
    layout = Layout.of_objects(ints([9001] * 11), ints([900 << 20] * 11), False)
    (order,) = job(layout, 100, 1, 1, True)
    walked = batches(order)
    assert sorted(index for batch, _ in walked for index in batch) == list(range(layout.samples))
    assert batches(order, 0, 777) == walked[777:]


@pytest.mark.slow
def test_a_billion_samples_resume_late_without_a_permutation_in_memory():
    (order,) = job(Layout.of_objects(ints([10**6] * 1000), ints([4 << 30] * 1000), False), 256, 1, 1, True)
    late = next(order.blocks(3, order.steps - 10)).indices
    assert len(np.unique(late)) == late.size
    assert 0 <= late.min() <= late.max() < 10**9


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_epochs_and_seeds_differ_and_a_seed_repeats(shuffle):
    orders = [flat(job(SHARDS, 32, 1, 1, shuffle, seed)[0], epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0), (0, 0)]]
    assert orders[0] == orders[3]
    for one, other in itertools.combinations([*orders[:3], range(SHARDS.samples)], 2):
        assert np.mean(np.equal(one, other)) < 0.1


def test_a_node_reads_the_same_samples_in_every_epoch():
    order = job(SHARDS, 64, 8, 2, True)[2]
    first, second = ({i for batch, _ in batches(order, epoch, 0, True) for i in batch} for epoch in (0, 1))
    assert first == second
    assert abs(len(first) - SHARDS.samples / 4) <= 1


def test_each_sample_lies_in_its_run():
    for shuffle in SHUFFLES:
        for block in job(SHARDS, 48, 1, 1, shuffle)[0].blocks(1):
            assert ((block.runs[0] <= block.indices) & (block.indices <= block.runs[1])).all()
            assert (block.runs[2] >= block.step + np.arange(len(block))[:, None]).all()


def golden():
    layouts = SHARDS, Layout.of_singles(1000, 1 << 30)
    orders = [job(layout, 96, 4, 2, shuffle, 7)[3] for layout in layouts for shuffle in (True, "full")]
    return [hashlib.sha256(repr(batches(order, 5)).encode()).hexdigest()[:12] for order in orders]


def test_golden_vectors():
    """Saved states depend on these. A different order needs a new order version."""
    assert hash_of(0).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's published first value
    assert permute(np.arange(10), 10, hash_of(1)).tolist() == [2, 3, 6, 1, 4, 0, 5, 7, 8, 9]
    assert golden() == ["d0d5f8162850", "30227e02b61f", "50099087a94d", "308dc1a8938f"]


def test_the_order_ignores_the_hash_seed():
    command = [sys.executable, "-c", "from tests.order.test_order import golden; print(golden())"]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "123"}, cwd=root, text=True)
    assert output.strip() == str(golden())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1, range(1))),
        ({"RANK": "5", "WORLD_SIZE": "8"}, (5, 8, range(5, 6))),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, (5, 8, range(4, 8))),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, (1, 2, range(1, 2))),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2, range(1, 2))),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}, (2, 3, range(2, 3))),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1, range(1))),
    ],
)
def test_ranks_come_from_the_launcher(environment, expected):
    assert Ranks.launched(environment=environment) == Ranks(*expected)


def test_a_bad_launcher_variable_is_named():
    with pytest.raises(ConfigError, match="WORLD_SIZE"):
        Ranks.launched(environment={"RANK": "0", "WORLD_SIZE": "two"})
