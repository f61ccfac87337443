"""JSON Lines and text whose counts are stated are scanned as they are read."""

import gzip
import json
import pickle

import numpy as np
import pytest
import zstandard

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets, put
from tests.formats.records import jsonl_of
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")
PACKERS = {"gz": gzip.compress, "zst": zstandard.compress}


def put_lines(store, prefix, counts, ending=".jsonl.gz", source="samples_per_shard", stated=None):
    """Return the options with which the counts are known, and the shards' bytes."""
    pack, stated, shards = PACKERS.get(ending.rpartition(".")[2], bytes), stated or counts, {}
    for shard, count in enumerate(counts):
        first = sum(counts[:shard])
        shards[f"{shard:02d}{ending}"] = pack(jsonl_of({"n": n, "text": "é" * n} for n in range(first, first + count)))
    put(store, prefix, shards)
    if source == "sizes.json":
        store.put(prefix + source, json.dumps(dict(zip(shards, stated, strict=True))).encode("utf-8-sig"))
    elif source == "_stats.json":
        put(store, prefix, {f"{n:02d}{source}": b'{"successes": %d}' % count for n, count in enumerate(stated)})
    return {source: stated[0]} if source == "samples_per_shard" else {}, sum(map(len, shards.values()))


def indices_of(loader):
    with loader:
        return [index for batch in loader for index in batch["__index__"].tolist()]


@pytest.mark.parametrize(
    ("ending", "source"),
    [
        (".jsonl.gz", "samples_per_shard"),
        (".jsonl.zst", "sizes.json"),
        (".json.gz", "_stats.json"),
        (".jsonl", "sizes.json"),
        (".txt", "samples_per_shard"),
        (".txt.gz", "sizes.json"),
    ],
)
def test_known_counts_put_the_scan_off_and_change_no_sample(store, prefix, ending, source, caplog):
    options, stored_bytes = put_lines(store, prefix, [6] * 7 + [2], ending, source)
    lazy = tiercache.dataset(prefix, **options)
    assert len(lazy) == 44
    assert {request.url[len(prefix) :][:2] for request in gets(store, ending)} == ({"00", "07"} if options else {"00"})

    order = indices_of(Loader(lazy, 8, shuffle=True))
    assert sorted(order) == list(range(44)) != order
    assert fetched_bytes(store, ending) == stored_bytes
    at_once = tiercache.dataset(prefix, lazy.format.name, on_error="skip")
    assert (lazy.format.is_lazy, at_once.format.is_lazy) == (True, False)
    assert everything(pickle.loads(pickle.dumps(lazy))) == everything(at_once)
    assert lazy.keys == at_once.keys
    with Loader(lazy, 8, shuffle=True) as first:
        next(iter(first))
        assert first.describe(3) == Loader(at_once, 8, shuffle=True).describe(3)
        resumed = Loader(at_once, 8, shuffle=True)
        resumed.load_state_dict(first.state_dict())
    assert indices_of(resumed) == order[8:]
    assert not caplog.records


@pytest.mark.parametrize("source", ["samples_per_shard", "sizes.json"])
@pytest.mark.parametrize("counts", [[3, 4, 4], [4, 3, 4], [4, 5, 4], [4, 0, 4], [4, 4, 5]], ids=str)
def test_a_wrong_count_is_reported(store, prefix, source, counts):
    options, _ = put_lines(store, prefix, counts, source=source, stated=[4, 4, 4])
    shard, true = next((shard, count) for shard, count in enumerate(counts) if count != 4)
    with pytest.raises(tiercache.DatasetError, match=rf"0{shard}\.jsonl\.gz has {true} samples, but {source} says 4"):
        indices_of(Loader(tiercache.dataset(prefix, **options), 2))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("01.jsonl.gz", gzip.compress(b'{"n": 1}\n{"n"\n'), r"01\.jsonl\.gz, once inflated, line 2, .* is not JSON"),
        ("01.jsonl.gz", gzip.compress(b"{}\n{}\n")[:-4], r"01\.jsonl\.gz.* cut short"),
        ("01.jsonl", gzip.compress(b"{}\n{}\n"), r"01\.jsonl is compressed or in UTF-16, but its name does not"),
    ],
    ids=["line", "stream", "name"],
)
def test_a_bad_shard_is_named_when_it_is_read(store, prefix, name, content, message):
    options, _ = put_lines(store, prefix, [2, 2, 2], name[2:])
    store.put(prefix + name, content)
    data = tiercache.dataset(prefix, **options)
    assert data[5]["n"] == 5
    with pytest.raises(tiercache.DatasetError, match=message):
        data[2]


def test_shards_in_utf_16_are_scanned_at_once(store, prefix):
    put(store, prefix, {f"{n}.jsonl": f'{{"n": {n}}}\r\n\r\n'.encode("utf-16") for n in range(3)})
    assert everything(tiercache.dataset(prefix, samples_per_shard=1)) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_types_come_from_the_first_shard_and_no_later_value_is_rounded(store, prefix, caplog):
    rows = [{"score": 0.5, "id": 1}, {"score": 1, "id": 2}, {"score": 1, "id": 2**53 + 1}, {"score": 1, "id": 0.5}]
    put(store, prefix, {f"{n}.jsonl": jsonl_of([row]) for n, row in enumerate([*rows, rows[0]])})
    data = tiercache.dataset(prefix, samples_per_shard=1)
    assert type(data[1]["score"]) is float
    assert not caplog.records
    with Loader(data, 5) as loader:
        assert next(iter(loader))["id"] == [1, 2, 2**53 + 1, 0.5, 1]
    assert ["3.jsonl, the column 'id' has other types" in record.message for record in caplog.records] == [True]


def test_a_misspelt_column_is_refused_at_opening(store, prefix):
    options, _ = put_lines(store, prefix, [2, 2, 2])
    assert tiercache.dataset(prefix, columns=["n"], **options)[3] == {"n": 3}
    with pytest.raises(tiercache.ConfigError, match="has no column 'txt': did you mean 'text'"):
        tiercache.dataset(prefix, columns=["txt"], **options)


def test_a_saved_manifest_keeps_the_counts_and_plans_scanned_shards_exactly(store, prefix, tmp_path):
    options, _ = put_lines(store, prefix, [3, 3, 3], ".jsonl")
    tiercache.dataset(prefix, **options).save(tmp_path / "saved.tiercache")
    data = tiercache.dataset(tmp_path / "saved.tiercache")
    assert data[4] == {"n": 4, "text": "éééé"}
    runs = data.format.runs(*map(np.array, ([4, 7], [4, 7])))
    assert runs.lengths.tolist() == [len(jsonl_of([data[4]])) - 1, data.manifest.objects.sizes[2]]
