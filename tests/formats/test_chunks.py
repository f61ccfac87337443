"""What MDS and LitData datasets have in common: finding shards, what is fetched, and damage."""

import itertools
import pickle

import pytest

import tiercache
from tests.datasets.conftest import unlisted  # noqa: F401
from tests.datasets.helpers import everything, gets, put
from tests.formats.chunk_helpers import blob, checked_ids, edited, large_litdata, large_mds, shuffled_epoch
from tiercache import ConfigError, DatasetError
from tiercache._formats.chunks import format as chunks
from tiercache._formats.chunks import indexing
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")

formats = pytest.mark.parametrize("name", ["mds", "litdata"])
MAKERS = {"mds": large_mds, "litdata": large_litdata}


@pytest.fixture(params=["indexed", "lazy", "compressed"])
def way(request, monkeypatch):
    if request.param == "lazy":
        monkeypatch.setattr(indexing, "_FEW_SHARDS", 0)
    return request.param


def ids_of(data):
    return [sample["id"] for sample in everything(data)]


@formats
def test_a_cold_epoch_fetches_the_data_once_and_the_next_nothing(store, prefix, name, way):
    files = MAKERS[name](12, 100, way == "compressed")
    put(store, prefix, files)
    data = tiercache.dataset(prefix)
    assert store.totals()["bytes"] < len(files["index.json"]) + 12 * 1000
    assert way == "indexed" or len(gets(store)) <= 2
    first = shuffled_epoch(data)
    assert first != sorted(first) == list(range(1200))
    assert store.totals()["bytes"] <= 1.1 * sum(map(len, files.values()))
    store.clear_log()
    assert shuffled_epoch(tiercache.dataset(prefix)) == first
    assert not gets(store)
    assert ids_of(data) == list(range(1200))


def test_save_pickle_select_mix_and_resume(store, prefix, tmp_path, way):
    put(store, prefix + "a/", large_mds(3, 40, way == "compressed"))
    put(store, prefix + "b/", large_litdata(2, 30, way == "compressed"))
    data, other = tiercache.dataset(prefix + "a/"), tiercache.dataset(prefix + "b/")
    assert data.keys[41].startswith("shard.00001.mds")
    assert data.keys[41].endswith(":1")
    data.select([90, 3]).save(tmp_path / "two.tiercache")
    assert ids_of(tiercache.dataset(tmp_path / "two.tiercache")) == [90, 3]
    assert pickle.loads(pickle.dumps(other))[-1] == {"blob": blob(59), "id": 59}
    mixed = tiercache.mix([(data, 2), (other, 1)])
    whole = shuffled_epoch(mixed)
    with Loader(mixed, 32, shuffle=True) as stopped, Loader(mixed, 32, shuffle=True) as resumed:
        start = checked_ids(itertools.islice(stopped, 2))
        resumed.load_state_dict(stopped.state_dict())
        assert start + checked_ids(resumed) == whole


def test_a_warmed_dataset_needs_no_request(store, prefix, cli, way):
    put(store, prefix, large_mds(3, 40, way == "compressed"))
    assert cli("warm", prefix).code == 0
    assert cli("warm", prefix, "--check").code == 0
    store.clear_log()
    assert sorted(shuffled_epoch(tiercache.dataset(prefix))) == list(range(120))
    assert not gets(store)


def test_reads_larger_than_the_cache_and_forgotten_tables(make_node, store, prefix, monkeypatch):
    monkeypatch.setattr(indexing, "_FEW_SHARDS", 0)
    monkeypatch.setattr(chunks, "_REMEMBERED_SHARDS", (1, 1))
    put(store, prefix, large_mds(4, 1500))
    data = make_node(ram_limit="8MiB", disk_limit="0").dataset(prefix)
    assert everything(data) == [{"blob": blob(n), "id": n} for n in range(6000)]
    assert data[1] == {"blob": blob(1), "id": 1}


@formats
def test_folders_indexes_and_single_shards(store, prefix, name):
    files = MAKERS[name](2, 2)
    for folder in ("part=1/", "part=0/deep/"):
        put(store, prefix + folder, files)
    assert ids_of(tiercache.dataset(prefix)) == [0, 1, 2, 3] * 2
    assert tiercache.dataset(prefix).keys[0].startswith("part=0/deep/")
    assert ids_of(tiercache.dataset(prefix + "part=1/index.json")) == [0, 1, 2, 3]
    assert ids_of(tiercache.dataset(prefix + "part=1/" + list(files)[1], name)) == [2, 3]
    assert everything(tiercache.dataset(prefix + "part=1", name, columns=["id"]))[3] == {"id": 3}


def test_an_index_on_a_server_with_no_listings(unlisted):  # noqa: F811
    unlisted.objects |= {f"/data/{key}": data for key, data in large_mds(2, 2).items()}
    assert ids_of(tiercache.dataset(f"{unlisted.endpoint}/data/index.json")) == [0, 1, 2, 3]


@formats
@pytest.mark.parametrize("fault", ["missing", "cut", "miscounted", "garbled"])
def test_a_shard_that_does_not_match_its_index_is_named_or_skipped(store, prefix, name, way, fault):
    files = MAKERS[name](3, 4, way == "compressed")
    key = list(files)[1]
    if fault == "miscounted":
        entries, count = ("shards", "samples") if name == "mds" else ("chunks", "chunk_size")
        files = edited(files, lambda index: index[entries][1].update({count: 3}))
    elif fault == "missing":
        del files[key]
    else:
        files[key] = files[key][:-5] if fault == "cut" else files[key][:8] + b"\xff" * 8 + files[key][16:]
    put(store, prefix, files)
    with pytest.raises(DatasetError, match=f"{prefix}{key} .*(missing|byte)"):
        everything(tiercache.dataset(prefix))
    data = tiercache.dataset(prefix, on_error="skip")
    assert ids_of(data) == [0, 1, 2, 3, 8, 9, 10, 11]
    assert [key in problem for problem in data.skipped] == [True]


def test_a_damaged_sample_is_named_with_its_offset(store, prefix):
    files = large_mds(1, 3)
    shard = files["shard.00000.mds"]
    at = shard.index(blob(1)) - 4
    put(store, prefix, files | {"shard.00000.mds": shard[:at] + b"\xff" * 4 + shard[at + 4 :]})
    data = tiercache.dataset(prefix)
    with pytest.raises(DatasetError, match=f"shard.00000.mds at byte {at} is damaged"):
        everything(data)
    assert data[2]["id"] == 2


@formats
@pytest.mark.parametrize(
    "text", [b"", b"[]", b'{"shards": [{', b'{"version": 2, "shards": [1], "chunks": [1]}', b"\xff"]
)
def test_a_damaged_index_is_named(store, prefix, name, text):
    put(store, prefix, {"index.json": text})
    with pytest.raises(DatasetError, match=f"{prefix}index.json is damaged"):
        tiercache.dataset(prefix, name)


def test_an_index_with_a_byte_order_mark_and_none_at_all(store, prefix):
    files = large_mds(1, 2)
    index = files.pop("index.json")
    put(store, prefix + "a/", files | {"index.json": b"\xef\xbb\xbf" + index + b"\r\n"})
    put(store, prefix + "b/", files)
    assert len(tiercache.dataset(prefix + "a/")) == 2
    with pytest.raises(DatasetError, match=r"has no index\.json"):
        tiercache.dataset(prefix + "b/")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"columns": ["blb"]}, "did you mean 'blob'"), ({"columns": []}, "list"), ({"allow_pickle": "no"}, "True")],
)
def test_wrong_options(store, prefix, options, message):
    put(store, prefix, large_mds(1, 2))
    with pytest.raises(ConfigError, match=message):
        tiercache.dataset(prefix, "mds", **options)
