"""Epochs, streams of steps, saved states, and asking about a step."""

import itertools
import json
import pickle

import pytest

import tiercache
from tests.loader.helpers import fetched, indices
from tests.samples import put_files
from tiercache import ConfigError, StateError, decoders
from tiercache_adapters.torch import Loader


def take(loader, count):
    return indices(itertools.islice(loader, count))


def epochs(data, count, **options):
    loader = Loader(data, 8, shuffle=True, **options)
    return [indices(loader) for _ in range(count)]


def resumed(loader, data, **options):
    new = Loader(data, 8, shuffle=True, **options)
    new.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return new


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_three_resumes_on_other_world_sizes_repeat_an_unbroken_run_and_its_augmentation(images, shuffle):
    def run(world_size, steps, state=None):
        options = {
            "decode": {"image": decoders.Image(8, crop="random", flip=True)},
            "transform": lambda sample, rng: sample | {"noise": rng.random()},
        }
        ranks, states = [], []
        for rank in range(world_size):
            with Loader(images, 6 // world_size, shuffle=shuffle, rank=rank, world_size=world_size, **options) as one:
                if state:
                    one.load_state_dict(json.loads(state))
                ranks.append(list(itertools.islice(itertools.chain(one, one, one), steps)))
                states.append(json.dumps(one.state_dict()))
        assert len(set(states)) == 1
        assert len(states[0]) < 500
        made = [
            sorted(
                (batch["__key__"][row], batch["image"][row].numpy().tobytes(), batch["noise"][row].item())
                for batch in step
                for row in batch["__valid__"].nonzero()[:, 0]
            )
            for step in zip(*ranks, strict=True)
        ]
        return made, states[0]

    pieces, state = [], None
    for world_size, steps in [(1, 2), (3, 3), (2, 6), (1, 4)]:  # the second ends with epoch 0
        made, state = run(world_size, steps, state)
        pieces += made
    assert pieces == run(1, 15)[0]


def test_a_resume_fetches_nothing_that_came_before(files, store, prefix):
    first = Loader(files, 8, steps=7)
    first.skip(5)
    loader = Loader(files, 8, steps=7)
    loader.load_state_dict(first.state_dict())
    assert indices(loader) == [list(range(40, 48)), [48, 49]]
    assert sorted(fetched(store, prefix)) == [f"{prefix}files/{n:05d}.dat" for n in range(40, 50)]


def test_iterating_again_starts_the_next_epoch_unless_nothing_was_delivered(shards):
    expected, loader = epochs(shards, 3), Loader(shards, 8, shuffle=True)
    iter(loader)
    stale = iter(loader)
    assert take(stale, 2) == expected[0][:2]
    assert indices(loader) == expected[1]
    with pytest.raises(tiercache.ConfigError, match="another iterator"):
        next(stale)
    for epoch in (2, 2, 0):
        loader.sampler.set_epoch(epoch)
        assert indices(loader) == expected[epoch]


def test_set_epoch_keeps_a_restored_position_only_in_its_own_epoch(shards):
    expected, loader = epochs(shards, 3), Loader(shards, 8, shuffle=True)
    loader.set_epoch(1)
    take(loader, 3)
    for epoch, rest in [(1, expected[1][3:]), (2, expected[2])]:
        new = resumed(loader, shards)
        new.set_epoch(epoch)
        assert indices(new) == rest
    ended = resumed(new, shards)
    ended.set_epoch(2)
    assert indices(ended) == []


def test_steps_are_one_stream_across_epochs(shards):
    stream = list(itertools.chain(*epochs(shards, 5)))
    loader = Loader(shards, 8, shuffle=True, steps=17)
    assert len(loader) == 17
    assert take(loader, 9) == stream[:9]
    for epoch in (None, 0, 1):  # the one that the stream began in, and the one that it is in
        new = resumed(loader, shards, steps=17)
        if epoch is not None:
            new.set_epoch(epoch)
        assert indices(new) == stream[9:17]
    assert indices(resumed(new, shards, steps=17)) == []
    assert indices(resumed(new, shards, steps=20)) == stream[17:20]
    assert indices(loader) == stream[9:17]
    assert indices(loader) == stream[17:34]


def test_a_trainers_count_of_passes_finds_its_place_in_a_stream(shards):
    loader = Loader(shards, 8, shuffle=True, steps=5)
    stream = indices(Loader(shards, 8, shuffle=True, steps=20))
    for number in (2, 3):
        loader.sampler.set_epoch(number)
        assert indices(loader) == stream[5 * number : 5 * number + 5]


def test_steps_need_a_batch(files):
    with pytest.raises(ConfigError, match="no batch"):
        Loader(files, 64, drop_last=True, steps=1)


def test_skip_before_within_and_between_passes(shards):
    expected, loader = epochs(shards, 4), Loader(shards, 8, shuffle=True)
    loader.skip(1)
    batches = iter(loader)
    assert take(batches, 1) == expected[0][1:2]
    loader.skip(2)
    assert indices(batches) == expected[0][4:]
    loader.skip(3)
    batches = iter(loader)
    assert take(batches, 1) == expected[1][3:4]
    loader.skip(5)
    assert indices(batches) == []
    assert indices(loader) == expected[2][2:]
    assert indices(loader) == expected[3]


def test_describe_names_the_bytes_of_a_step(shards):
    loader = Loader(shards, 4, shuffle=True, rank=1, world_size=2)
    batches = [*loader, *loader]
    for step in (0, 6, 9):
        batch, reads = batches[step], loader.describe(step)
        assert [read["key"] for read in reads] == batch["__key__"]
        assert [read["valid"] for read in reads] == batch["__valid__"].tolist()
        for read, data in zip(reads, batch["bin"], strict=True):
            assert data in tiercache.connect().read(read["url"], read["offset"], read["length"])
    assert loader.describe(2, epoch=1) == loader.describe(9)


def test_a_pickled_loader_keeps_its_place(shards):
    loader = Loader(shards, 8, shuffle=True, decode={"cls": int})
    list(loader)
    assert indices(pickle.loads(pickle.dumps(loader))) == indices(loader)


def test_a_new_object_blocks_a_resume_unless_the_manifest_was_saved(files, node, store, prefix, tmp_path):
    loader = Loader(files, 8, shuffle=True)
    take(loader, 2)
    files.save(tmp_path / "manifest")
    put_files(store, f"{prefix}files/new/", 1)
    grown = tiercache.dataset(f"{prefix}files/", format="files", cache=node.connect(metadata_ttl=0))
    with pytest.raises(StateError, match="50 samples then, 51 now"):
        resumed(loader, grown)
    assert indices(resumed(loader, tiercache.dataset(tmp_path / "manifest"))) == epochs(files, 1)[0][2:]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "other"}, "another dataset"),
        ({"global_batch": 16}, "use batch_size=8"),
        ({"global_batch": 7}, "7 does not divide among 2 ranks"),
        ({"seed": 1}, "seed=1"),
        ({"shuffle": "full"}, "shuffle='full'"),
        ({"drop_last": True}, "drop_last=True"),
        ({"version": 2}, "upgrade"),
        ({"order_version": 3}, "upgrade"),
        ({"epoch": "one"}, "damaged"),
        ({"epoch": -1}, "damaged"),
        ({"position": 3}, "damaged"),
        ({"position": 800}, "damaged"),
    ],
    ids=str,
)
def test_a_state_that_does_not_fit_says_why_and_changes_nothing(changes, message):
    loader = Loader(range(50), 4, rank=0, world_size=2)
    loader.skip(1)
    state = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state | changes)
    assert loader.state_dict() == state


@pytest.mark.parametrize("state", [None, {}, "state.json", {"model": 1}, {"version": 1}], ids=str)
def test_something_else_is_not_a_state(state):
    with pytest.raises(StateError):
        Loader(range(50), 4).load_state_dict(state)
