"""Changing a run midway, with no store."""

import numpy as np
import pytest

import tiercache
from tests.order.jobs import Job, Sharded, by_source, ids, random_dataset
from tiercache import ConfigError, StateError
from tiercache._order.hashing import hash_of
from tiercache._order.shards import Shards

SHUFFLES = (False, True, "full")
WEB, CODE = Sharded("web", dict.fromkeys(range(0, 8, 2), 300)), Sharded("code", {0: 90, 5: 110})
MORE_WEB = WEB.with_shards(WEB.counts | {3: 50})


def grown(rng, data):
    return data.with_shards({int(rng.integers(1000)): int(rng.integers(1, 300)) for _ in range(3)} | data.counts)


def mix(**parts):
    return tiercache.mix(parts)


class Passes:
    """Fails if a sample comes again before all the others of its source have come."""

    def __init__(self):
        self._seen = {}

    def note(self, samples, datasets):
        for name, drawn in by_source(samples).items():
            seen, everything = self._seen.setdefault(name, set()), set(ids(datasets[name]))
            for sample in drawn:
                assert sample in everything
                assert sample not in seen
                seen.add(sample)
                if len(seen) == len(everything):
                    seen.clear()


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_changes_repeat_and_lose_nothing_and_their_states_resume_exactly(shuffle):
    for seed in range(3):
        rng, passes, state = np.random.default_rng(seed), Passes(), None
        datasets = {name: random_dataset(rng, name) for name in "abcd"}
        names = ["a"]
        for _ in range(5):
            datasets = {name: grown(rng, data) if rng.random() < 0.3 else data for name, data in datasets.items()}
            names = rng.permutation([names[0], *(name for name in datasets if name != names[0] and rng.random() < 0.5)])
            parts = {str(name): (datasets[name], rng.uniform(0.2, 1)) for name in names}
            data = datasets[names[0]] if len(names) == 1 else tiercache.mix(parts if seed % 2 else parts.values())
            size, options = 2 * int(rng.choice([1, 7, 48, 80])), {"shuffle": shuffle, "seed": seed}
            job, pair = Job(data, size, **options), Job(data, size, world_size=2, **options)
            if state:
                job.load(state, strict=False)
            steps = int(rng.integers(min(job.order.steps, 40) + (bool(shuffle) or bool(state)) * 3))
            again = pair.load(job.state()).batches(steps)
            samples, state = job.samples(steps), job.state()
            assert sorted(samples) == sorted(ids(data, [index for batch in again for index in batch])), seed
            assert pair.state() == state, seed
            passes.note(samples, datasets)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("data", [WEB, MORE_WEB, mix(web=(MORE_WEB, 1))], ids=["same", "grown", "mixed"])
def test_the_rest_of_the_epoch_is_what_one_dataset_had_left(shuffle, data):
    first = Job(WEB, 96, shuffle, world_size=3)
    before = ids(WEB, [index for batch in first.batches(5) for index in batch])
    job = Job(data, 160, shuffle, world_size=4, node_size=2).load(first.state(), strict=False)
    after = ids(data, [index for batch in job.batches() for index in batch])
    assert sorted(before + after) == sorted(ids(data))
    following = job.batches(job.order.steps)
    assert sorted(index for batch in following for index in batch) == list(range(len(data)))


def test_a_node_keeps_its_share_when_the_batch_changes():
    data = Sharded("a", dict.fromkeys(range(8), 1000), 250_000)
    first, usual = Job(data, 128, world_size=2), Job(data, 128, world_size=2)
    first.batches(20)
    share = {index for batch in usual.by_rank()[0] for index in batch}
    rest = Job(data, 256, world_size=2).load(first.state(), strict=False).by_rank()[0]
    assert np.mean([index in share for batch in rest for index in batch]) > 0.99


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_new_weights_hold_at_once_and_the_epoch_lasts_until_every_pass_has_ended(shuffle):
    first = Job(mix(web=(WEB, 0.9), code=(CODE, 0.1)), 96, shuffle)
    before = first.samples(4)
    job = Job(mix(code=(CODE, 0.5), web=(WEB, 0.5)), 160, shuffle).load(first.state(), strict=False)
    after = job.samples(1)
    assert len(by_source(after)["code"]) == 80
    assert sorted(by_source(before + after + job.samples())["web"]) == ids(WEB)


def test_steps_count_on_and_naming_the_first_epoch_keeps_the_place():
    first = Job(CODE, 20, limit=50)
    first.batches(33)
    (schedule,) = Job(CODE, 4, limit=50).load(first.state(), strict=False).schedules
    schedule.set_epoch(0)
    blocks = list(schedule.blocks())
    assert sum(map(len, blocks)) == 17
    assert schedule.at(33, 0).place == schedule.place
    with pytest.raises(ConfigError, match="changed midway"):
        schedule.at(32, 0)


@pytest.mark.parametrize("data", [WEB, mix(web=(WEB, 1), code=(CODE, 1))], ids=["alone", "mixed"])
def test_going_back_to_an_earlier_epoch_gives_the_order_of_a_new_run(data):
    first = Job(WEB, 96)
    first.batches(15)
    job = Job(data, 50).load(first.state(), strict=False)
    job.schedules[0].set_epoch(0)
    assert job.batches(3) == Job(data, 50).batches(3)


def test_a_state_of_the_first_release_can_change_its_batch_but_a_mix_only_between_epochs():
    def released(job):
        return {name: value for name, value in job.state().items() if name not in ("shards", "window_runs", "sources")}

    data, other = mix(web=(WEB, 3), code=(CODE, 1)), mix(web=(WEB, 1), code=(CODE, 1))
    start = released(Job(data, 96)) | {"order_version": 1}
    first = Job(data, 96).load(start)
    before = first.batches(5)
    job = Job(data, 160).load(released(first), strict=False)
    with pytest.raises(StateError, match="save it again"):
        Job(other, 96).load(released(first), strict=False)
    with pytest.raises(StateError, match="finish that epoch"):
        Job(other, 96).load(job.state(), strict=False)
    assert sorted(index for batch in before + job.batches() for index in batch) == list(range(len(data)))
    assert len(set(by_source(Job(other, 96).load(job.state(), strict=False).samples(4))["code"])) == 192


@pytest.mark.parametrize(
    ("data", "size", "message", "others"),
    [
        (
            mix(web=(WEB, 1), code=(CODE, 1)),
            96,
            r"weights changed \('web' from 75.00% to 50.00%",
            "added|removed|batch",
        ),
        (mix(web=(WEB, 3), code=(CODE, 1)), 160, "global batch is 96", "weights|added|removed"),
        (mix(web=(WEB, 3)), 96, r"removed.*unknown.*'code'", "weights|added|batch"),
        (mix(web=(WEB, 3), code=(CODE, 1), art=(Sharded("art", {0: 9}), 1)), 96, "added.*'art'", "weights|removed"),
        (mix(web=(MORE_WEB, 3), code=(CODE, 1)), 96, "shards were added.*'web': 1200.*1250", "weights|removed"),
        (mix(code=(CODE, 1), web=(WEB, 3)), 96, "order of the sources", "added|removed|batch"),
    ],
)
def test_the_strict_error_says_what_changed(data, size, message, others):
    first = Job(mix(web=(WEB, 3), code=(CODE, 1)), 96)
    first.batches(2)
    with pytest.raises(StateError, match=f"{message}.*strict=False") as caught:
        Job(data, size).load(first.state())
    assert not any(word in str(caught.value) for word in others.split("|"))


@pytest.mark.parametrize("shards", [{0: 300, 2: 300, 4: 300}, WEB.counts | {2: 299, 9: 5}], ids=["lost", "changed"])
def test_a_source_that_lost_or_changed_a_shard_is_refused_unless_it_is_renamed(shards):
    changed = WEB.with_shards(shards)
    for make in (lambda web: web, lambda web: mix(web=(web, 1)), lambda web: tiercache.mix([(web, 1), (CODE, 1)])):
        first = Job(make(WEB), 96)
        first.batches(2)
        with pytest.raises(StateError, match="has changed"):
            Job(make(changed), 96).load(first.state(), strict=False)
    job = Job(mix(web2=(changed, 1)), 96).load(Job(mix(web=(WEB, 1)), 96).state(), strict=False)
    assert sorted(job.samples()) == ids(changed)


@pytest.mark.parametrize(
    "damage",
    [{"legs": []}, {"legs": [{"lanes": 3}]}, {"legs": [{"lanes": 4, "taken": 10**6}]}, {"legs": [{}, {"lanes": 4}]}]
    + [{"legs": [{"lanes": 4, "shards": text}, {"lanes": 4}]} for text in ("x", "1 1 ", "1 1 00000")],
    ids=str,
)
def test_a_damaged_source_is_named_and_changes_nothing(damage):
    job = Job(mix(web=(WEB, 3), code=(CODE, 1)), 96)
    job.batches(2)
    state = job.state()
    with pytest.raises(StateError, match="damaged"):
        job.load(state | {"sources": [state["sources"][0] | damage, state["sources"][1]]})
    assert job.state() == state


@pytest.mark.parametrize(("count", "added"), [(50, 500), (100_000, 5)])
def test_earlier_files_are_found_among_those_that_were_added(count, added):
    rng = np.random.default_rng(0)
    places = rng.integers(0, count + 1, added) if count < added else np.arange(added).repeat(9) * count // (added - 1)
    places[9:-9] += 77 * (count > added)
    old = hash_of(np.arange(count))
    new = Shards(np.insert(old, places, hash_of(1, np.arange(len(places)))), None)
    summary = Shards(old, None).summary
    flags, is_whole = new.find(summary)
    assert is_whole
    assert (new.digests[flags] == old).all()
    assert len(summary) < 350
    assert not Shards(new.digests[new.digests != old[17]], None).find(summary)[1]
