"""Mixes of token files: deferred copies from all sources at once, open tables, `warm` and `estimate`."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiercache
from benchmarks.accounting import estimate_against_run
from tests.datasets.helpers import put_named
from tests.helpers import gets, until
from tests.samples import payload
from tiercache._base.units import MIB
from tiercache._client.channel import Channel
from tiercache._loader.lookups import MixedLookup
from tiercache._protocol import messages
from tiercache_adapters.numpy import Loader

TOKENS = {"format": "tokens", "dtype": "uint16", "seq_len": 16385}


def opened(node, store, prefix, sizes, weights):
    """Return a mix of one file for each size, and the files' windows by name."""
    files = {f"s{number}": payload(number, size) for number, size in enumerate(sizes)}
    store.put_many({f"{prefix}{name}/a.bin": raw for name, raw in files.items()})
    parts = {name: (node.dataset(f"{prefix}{name}/", **TOKENS), w) for name, w in zip(files, weights, strict=True)}
    return tiercache.mix(parts), {name: np.frombuffer(raw, np.uint16) for name, raw in files.items()}


def test_a_cached_mix_is_copied_late_and_survives_eviction(make_node, store, prefix, cli, monkeypatch):
    node = make_node(ram_limit="64MiB", disk_limit="0")
    data, tokens = opened(node, store, prefix, [12 * MIB, 6 * MIB, 2 * MIB], [3, 2, 1])
    copies, load = [], MixedLookup.load
    monkeypatch.setattr(MixedLookup, "load", lambda *arguments: copies.append(1) or load(*arguments))
    monkeypatch.setattr("tiercache._loader.deferred_copies._COPY_BYTES", MIB)

    def check(batches):
        for batch in batches:
            starts = [int(key.rpartition(":")[2]) for key in data.keys_at(batch["__index__"])]
            windows = [tokens[name][at : at + 16385] for name, at in zip(batch["__source__"], starts, strict=True)]
            np.testing.assert_array_equal(batch["tokens"], windows, strict=True)

    with Loader(data, 16, shuffle=True) as loader:
        until(lambda: list(loader) and copies)
        list(loader)
        batches = iter(loader)
        check(itertools.islice(batches, 20))
        assert cli("evict", "--all").code == 0
        check(batches)


def test_sources_on_disk_and_in_ram_are_copied_together(make_node, store, prefix):
    """The sources are one dataset's, or each might always find room in RAM by evicting the other."""
    whole = opened(node := make_node(ram_limit="8MiB"), store, prefix, [14 * MIB], [1])[0].sources["s0"]
    data = tiercache.mix({"a": (whole.select(range(320)), 5), "b": (whole.select(range(320, len(whole))), 2)})
    with Loader(data, 16, shuffle=True) as loader:
        list(loader)
    node.client().verify()  # it answers once the queued writes are done
    rng = np.random.default_rng(0)

    def partly_from_disk():
        indices = rng.permutation(len(data))[:100]  # new ones each time, since those that came through RAM stay there
        (lookup := MixedLookup(data, indices, None)).find(data.read_now)
        return lookup.locations.is_partly_on_disk and (copied := lookup.load(30, 60)) and (indices, copied)

    indices, copied = until(partly_from_disk)
    expected = data.load(indices[30:90], data.read_now)
    assert copied["__source__"] == expected["__source__"]
    np.testing.assert_array_equal(copied["tokens"], expected["tokens"], strict=True)


def test_each_of_many_sources_is_opened_once(node, store, prefix, monkeypatch):
    data, _ = opened(node, store, prefix, [40_000] * 20, [1] * 20)
    opens, call = [], Channel.call

    def watched(channel, request, *arguments):
        opens.extend([request] * isinstance(request, messages.Open))
        return call(channel, request, *arguments)

    monkeypatch.setattr(Channel, "call", watched)
    assert len(list(Loader(data, 20, shuffle=True, steps=4))) == 4
    assert len(opens) == 20


def test_warm_fetches_what_a_node_reads_after_a_change(node, store, prefix, cli, tmp_path):
    data, _ = opened(node, store, prefix, [12 * MIB, 4 * MIB], [1, 1])
    data.save(tmp_path / "mix")
    (first := Loader(data.sources["s0"], 8, shuffle=True)).skip(5)
    (tmp_path / "state").write_text(json.dumps({"global_step": 5, "loader": (state := first.state_dict())}))
    flags = ("--state", tmp_path / "state", "--world-size", 2, "--ranks", 1, "--steps", 10)
    assert "add --changed" in cli("warm", tmp_path / "mix", *flags).err
    assert cli("warm", tmp_path / "mix", *flags, "--changed").code == 0
    store.clear_log()
    with Loader(data, 4, shuffle=True, steps=15, rank=1, world_size=2) as loader:
        loader.load_state_dict(state, strict=False)
        assert (len(list(loader)), gets(store)) == (10, [])


def test_warm_fetches_each_source_once_however_long_the_epoch_is(node, store, prefix, cli, tmp_path):
    data, _ = opened(node, store, prefix, [MIB, MIB], [1, 1e-10])
    data.save(tmp_path / "mix")
    assert cli("warm", tmp_path / "mix").code == cli("estimate", tmp_path / "mix").code == 0
    store.clear_log()
    assert ([len(list(Loader(source, 31))) for source in data.sources.values()], gets(store)) == ([1, 1], [])


@pytest.mark.slow
def test_the_estimate_counts_a_repeated_source_once(make_node, store, prefix, tmp_path):
    opened(make_node(), store, prefix, [12 * MIB, 2 * MIB], [1, 1])[0].save(tmp_path / "mix")
    found = estimate_against_run(store, make_node(ram_limit="64MiB"), tmp_path / "mix", 8)
    assert found["bytes_ratio"] == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_the_estimate_counts_single_reads_of_tokens_beside_a_source_of_row_groups(make_node, store, prefix, tmp_path):
    node = make_node(ram_limit="16MiB", disk_limit="0")
    tokens, _ = opened(node, store, prefix, [24 * MIB], [1])
    pq.write_table(pa.table({"text": ["a"] * 10}), tmp_path / "a.parquet")
    store.put(f"{prefix}a.parquet", (tmp_path / "a.parquet").read_bytes())
    tiercache.mix([(tokens, 9), (node.dataset(f"{prefix}a.parquet"), 1)]).save(tmp_path / "mix")
    tokens.save(tmp_path / "alone")
    alone, mixed = (node.json("estimate", tmp_path / name, "--batch-size", 16)["requests"] for name in ("alone", "mix"))
    assert 500 < alone <= mixed < 2 * alone


def test_windows_with_their_fields_weigh_by_tokens(node, store, prefix):
    store.put(f"{prefix}a.bin", bytes(4800))
    short, long = (tiercache.dataset(prefix, dtype="uint16", seq_len=length, eos=0) for length in (8, 24))
    names = tiercache.mix({"short": (short, 1), "long": (long, 1)}).column("__source__").tolist()
    assert (names.count("short"), names.count("long")) == (300, 100)
    assert set(tiercache.mix({"a": (short, 1), "b": (long, 1)}).column("__source__")) == {"a", "b"}


def carried_over(old, new):
    (first := Loader(old, 2, shuffle=True)).skip(2)
    with Loader(new(), 2, shuffle=True) as loader:
        loader.load_state_dict(first.state_dict(), strict=False)
        return list(loader)


def test_a_source_with_no_name_that_changed_is_not_taken_for_a_new_one(node, store, prefix):
    a, b, c = opened(node, store, prefix, [MIB] * 3, [1] * 3)[0].sources.values()

    def listed(first):
        return tiercache.mix([(first, 1), (b, 1)])

    def rewritten():
        store.put(prefix + "s0/a.bin", payload("other", MIB))
        return listed(node.dataset(prefix + "s0/", **TOKENS))

    assert carried_over(listed(a), lambda: listed(c))
    for changed in (lambda: listed(a.select(range(1, 20))), rewritten):
        with pytest.raises(tiercache.StateError, match="the source number 1 has changed"):
            carried_over(listed(a.select(range(20))), changed)


def test_sources_that_were_merged_are_not_read_again(node, store, prefix):
    data, _ = opened(node, store, prefix, [MIB] * 2, [1] * 2)
    with pytest.raises(tiercache.StateError, match="has gained the shards of the source 's1'"):
        carried_over(data, lambda: tiercache.mix({"both": (node.dataset(prefix, **TOKENS), 1)}))


def test_an_added_class_may_not_change_the_labels_of_a_run(node, store, prefix):
    put_named(store, prefix, [f"{name}/{number}.jpg" for name in ("run", "walk") for number in range(5)])
    old = tiercache.dataset(prefix)
    put_named(store, prefix, ["jump/0.jpg"])
    with pytest.raises(tiercache.StateError, match=r"change the labels.*classes="):
        carried_over(old, lambda: tiercache.dataset(prefix))
    rest = carried_over(old, lambda: tiercache.dataset(prefix, classes=["run", "walk", "jump"]))
    labels = [pair for batch in rest for pair in zip(batch["__key__"], batch["label"].tolist(), strict=True)]
    assert (len(labels), dict(labels)["jump/0.jpg"]) == (7, 2)
