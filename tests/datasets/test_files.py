"""Loose files and image folders, choosing a format, and what every dataset can do."""

import pickle

import numpy as np
import pytest
import torch

import tiercache
from tests.datasets.helpers import everything, gets, put, put_named
from tests.samples import payload, put_files, put_shards, tar_of

pytestmark = pytest.mark.usefixtures("node")


def test_n_files_cost_n_gets_and_then_nothing(store, prefix):
    files = put_files(store, prefix, 50)
    assert {sample["__key__"]: sample["data"] for sample in everything(tiercache.dataset(prefix))} == files
    assert store.totals() == {"get": 50, "head": 0, "list": 1, "bytes": 50_000}
    store.clear_log()
    assert len(everything(tiercache.dataset(prefix.rstrip("/")))) == 50
    assert [request.operation for request in store.log()] == ["list"]


def test_indices_of_every_kind(store, prefix):
    keys = list(put_files(store, prefix, 10))
    data = tiercache.dataset(prefix)
    for index in (3, -7, np.int32(3), np.uint8(3), np.int64(-7), torch.tensor(3)):
        assert data[index] == {"__key__": keys[3], "data": payload(keys[3], 1000)}
    assert [sample["__key__"] for sample in data.__getitems__(np.array([9, 0, 9], np.uint64))] == [
        keys[i] for i in (9, 0, 9)
    ]
    assert data.__getitems__([]) == []
    assert [sample["__key__"] for sample in data] == list(data.keys) == list(data.keys()) == keys
    assert (data.keys[-1], data.keys[2:6:2]) == (keys[-1], keys[2:6:2])
    for index in (10, -11):
        with pytest.raises(IndexError, match=f"no sample {index}: the dataset has 10"):
            data[index]
    for index in (1.5, "a", slice(2)):
        with pytest.raises(tiercache.ConfigError, match="not a whole number"):
            data[index]


def test_select(store, prefix):
    keys = list(put_files(store, prefix, 10))
    data = tiercache.dataset(prefix)
    for indices, expected in [
        ([4, -1, 4], [4, 9, 4]),
        (range(9, -1, -3), [9, 6, 3, 0]),
        (slice(7, None), [7, 8, 9]),
        (np.arange(10) % 4 == 0, [0, 4, 8]),
        (torch.tensor([2, 1]), [2, 1]),
        ([], []),
    ]:
        chosen = pickle.loads(pickle.dumps(data.select(indices)))
        assert [sample["__key__"] for sample in everything(chosen)] == [keys[at] for at in expected] == chosen.keys
    assert data.select([5, 6, 7]).select([-1, 0]).keys == [keys[7], keys[5]]
    for indices in ([10], [0.5], [[1]], [True], 3):
        with pytest.raises(tiercache.ConfigError):
            data.select(indices)


def classes_and_labels(data):
    return data.classes, [sample["label"] for sample in everything(data)]


def test_classes_are_numbered_in_sorted_order_of_their_names(store, prefix):
    # As keys "a-b/" sorts before "a/", and as names "a" sorts first.
    put_named(store, prefix, ["a/1.jpg", "a-b/deep/1.PNG", "B/1.webp", "a/notes.txt", "labels.csv", "LICENSE"])
    data = tiercache.dataset(prefix)
    assert classes_and_labels(data) == (["B", "a", "a-b"], [0, 2, 1])
    assert data[2] == {"__key__": "a/1.jpg", "image": b"a/1.jpg", "label": 1}
    assert data.select([1]).classes == data.classes
    assert not hasattr(tiercache.dataset(prefix, "files"), "classes")


def test_several_prefixes_are_classes_or_trees_of_them(store, prefix):
    put_named(store, prefix, ["one/cat/1.jpg", "one/dog/1.jpg", "one/preview.jpg", "two/dog/1.jpg"])
    for urls, expected in [
        (["one/", "two/"], (["cat", "dog"], [0, 1, 1])),
        (["{one,two}"], (["cat", "dog"], [0, 1, 1])),
        (["one/dog", "one/cat"], (["cat", "dog"], [0, 1])),
        (["one/*/*.jpg"], (["cat", "dog"], [0, 1])),
    ]:
        assert classes_and_labels(tiercache.dataset([prefix + url for url in urls], "imagefolder")) == expected
    with pytest.raises(tiercache.DatasetError, match="folder above the classes"):
        tiercache.dataset(prefix + "one/cat/", "imagefolder")


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        (["a.jpg", "b.wav"], {"data"}),
        (["a.txt"], {"data"}),
        (["cat/a.JPG", "dog/a.png", "classes.txt"], {"image", "label"}),
        (["0.TAR", "0.parquet", "notes.txt", "LICENSE"], {"txt"}),
        (["0.tar", "cat/a.jpg"], None),
        (["train.bin"], None),
    ],
)
def test_auto_answers_only_where_it_is_clear(store, prefix, keys, fields):
    put(store, prefix, dict.fromkeys(keys, tar_of([("a.txt", b"")])))
    if fields:
        assert tiercache.dataset(prefix)[0].keys() == {"__key__", *fields}
    else:
        with pytest.raises(tiercache.ConfigError, match="pass format="):
            tiercache.dataset(prefix)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "webdatset"}, "did you mean 'webdataset'"),
        ({"format": "files", "seq_len": 4}, "no option 'seq_len'"),
        ({"shufle": True}, "no option 'shufle'"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"format": "tokens", "dtype": "uint16"}, "needs seq_len"),
        ({"seq_len": 0}, "at least 1"),
        ({"seq_len": 4, "dtype": "text"}, "NumPy number type"),
        ({"seq_len": 4}, "pass their type"),
        ({"fields": ["jpg"]}, "map names to extensions"),
        ({"samples_per_shard": "9"}, "whole number"),
    ],
)
def test_bad_options_say_what_to_write(store, prefix, arguments, message):
    put_files(store, prefix, 2)
    with pytest.raises(tiercache.ConfigError, match=message):
        tiercache.dataset(prefix, **arguments)


def test_an_overwritten_object_is_never_mixed_in(store, prefix, node):
    put(store, prefix, {"read.dat": b"old", "unread.dat": b"old"})
    running = tiercache.dataset(prefix)
    assert running[0]["data"] == b"old"
    put(store, prefix, {"read.dat": b"new", "unread.dat": b"new"})
    assert running[0]["data"] == b"old"
    with pytest.raises(tiercache.ObjectChangedError, match=r"unread\.dat"):
        running[1]
    later = tiercache.dataset(prefix, cache=node.connect(metadata_ttl=0))
    assert [sample["data"] for sample in everything(later)] == [b"new", b"new"]


def test_a_pickle_is_small_and_reopens_on_another_node_or_raises(store, prefix, make_node, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-secret-value")
    put_files(store, prefix + "kept/", 2000, 10)
    put_files(store, prefix + "grown/", 2)
    kept, grown = tiercache.dataset(prefix + "kept/").select(range(5, 2000)), tiercache.dataset(prefix + "grown/")
    pickles = pickle.dumps(kept), pickle.dumps(grown)
    assert len(pickles[0]) < 1000
    assert b"a-secret-value" not in pickles[0]
    store.put(prefix + "grown/new.dat", b"")
    store.clear_log()
    assert len(pickle.loads(pickles[1])) == 2
    assert store.log() == []

    other = make_node()
    assert pickle.loads(pickles[0])[-1] == kept[-1]
    assert other.stats()["origin"]["get"] == 1
    with pytest.raises(tiercache.DatasetError, match="grown/ has changed since"):
        pickle.loads(pickles[1])


@pytest.mark.slow
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_a_stock_dataloader_reads_it(store, prefix, start, workers):
    keys = put_shards(store, prefix, [7, 7, 3])
    data = tiercache.dataset(prefix, samples_per_shard=7)
    data[0]
    batches = list(torch.utils.data.DataLoader(data, 4, num_workers=workers, multiprocessing_context=start))
    assert [key for batch in batches for key in batch["__key__"]] == keys
    assert [value for batch in batches for value in batch["bin"]] == [payload(key, 1000) for key in keys]
    assert data[8]["cls"] == b"1"
    assert len(gets(store)) == 3
