"""Splits never merge by accident, and `split=` chooses among them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiercache
from tests.datasets.helpers import everything, put, put_named
from tests.samples import tar_of
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._client.finding import FoundObjects
from tiercache._datasets import splits
from tiercache._formats import split_names
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")

ROOT = "s3://bucket/training_runs/"
TREE = ["train/cat/1.jpg", "train/dog/1.jpg", "val/cat/2.jpg", "val/dog/2.jpg"]


def found_of(keys):
    objects = ObjectTable.of([ObjectInfo(ROOT + key, 1, "v") for key in sorted(keys)])
    return FoundObjects(ROOT, objects, ROOT, [ROOT], set(), {}, [(ROOT, objects)])


@pytest.mark.parametrize(
    ("train", "others", "names"),
    [
        ("train.bin", "val.bin meta.pkl", "train, val"),
        ("fineweb_train_000001.bin fineweb_train_000002.bin", "fineweb_val_000000.bin", "train, val"),
        ("test_run_train_1.bin", "test_run_val_1.bin", "train, val"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet README.md", "train, validation"),
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet foo-00000-of-00001.parquet", "test, train"),
        ("de/c4-train.00000.json.gz en/c4-train.00000.json.gz", "en/c4-validation.00000.json.gz", "train, validation"),
        ("train/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow dataset_dict.json", "test, train"),
        ("train/00.jsonl.zst", "val.jsonl.zst", "train, val"),
        ("year=1/split=train/part-0.parquet", "year=1/split=dev/part-0.parquet", "dev, train"),
        ("train2017/1.jpg", "val2017/1.jpg annotations/instances_train2017.json", "train2017, val2017"),
        ("TRAIN/a/1.jpg", "Eval/a/1.jpg preview.png", "Eval, TRAIN"),
        ("trainA/1.jpg trainB/1.jpg", "testA/1.jpg", "testA, trainA, trainB"),
        ("chair/train/1.off desk/train/1.off", "chair/test/1.off desk/test/1.off", "test, train"),
        ("images/train/1.jpg labels/train/1.txt", "images/valid/1.jpg labels/valid/1.txt", "train, valid"),
        ("training_data/train/a.wav", "training_data/test/a.wav", "test, train"),
        ("train/pos/1.txt", "test/pos/1.txt imdb.vocab", "test, train"),
        ("train/a/1.jpg", "val/a/1.jpg more/a/1.jpg", "train, val"),
        ("train.json", "test.json dataset_info.json", "test, train"),
        ("train.tsv", "dev.tsv test.tsv validated.tsv", "dev, test, train"),
        ("train.csv", "test.csv sample_submission.csv", "test, train"),
        ("train_data.jsonl", "test_data.jsonl all_data.jsonl", "test, train"),
        ("training_set/a/1.jpg", "test_set/a/1.jpg single_prediction/1.jpg", "test_set, training_set"),
        ("seg_train/seg_train/a/1.jpg", "seg_test/seg_test/a/1.jpg seg_pred/seg_pred/1.jpg", "seg_test, seg_train"),
        ("train_lmdb/data.mdb", "val_lmdb/data.mdb", "train_lmdb, val_lmdb"),
    ],
)
def test_layouts_with_splits(train, others, names):
    found = found_of([*train.split(), *others.split()])
    with pytest.raises(tiercache.ConfigError, match=f'has the splits {names}: pass split="(seg_)?(?i:train)'):
        splits.refuse_merging(found, "auto", [])
    notes = ("README.md", "dataset_dict.json", "meta.pkl")
    chosen = [url.removeprefix(ROOT) for url in splits.chosen(found, "auto", "train").objects.urls]
    assert [key for key in chosen if key not in notes] == train.split()
    with pytest.raises(tiercache.ConfigError, match=f"no split 'holdout': its splits are {names}"):
        splits.chosen(found, "auto", "holdout")


@pytest.mark.parametrize(
    "keys",
    [
        "apple/1.png train/train_s_01.png tank/1.png",
        "bullet_train/1.jpg test_tube/1.jpg tench/1.jpg",
        "bullet_train/images/1.jpg test_tube/images/1.jpg tench/images/1.jpg eel/images/1.jpg owl/images/1.jpg",
        "strength_training/s1/1.jpg fitness_test/s1/1.jpg yoga/s1/1.jpg",
        "bus/1.wav test/1.wav train/1.wav",
        "cat/1.jpg dog/1.jpg train.txt val.txt",
        "0.tar 1.tar splits/train.json splits/val.json",
        "constraint.jsonl contest.jsonl interval.jsonl TRAINS.jsonl DEVICE.jsonl",
        "dev-forum.jsonl train-timetables.jsonl wiki.jsonl",
        "train-0.tar train-1.tar val/.keep test.py",
    ],
)
def test_layouts_with_no_splits_to_merge(keys):
    assert splits.refuse_merging(found_of(keys.split()), "auto", []) is None


@pytest.mark.parametrize(
    "pattern", ["{0:06}.jpg", "{1:03}/{0:06}.jpg", "{0:06}/1.jpg", "train_{0:06}.jpg", "{0}_train.tar"]
)
def test_the_check_looks_at_few_of_many_keys(pattern, monkeypatch):
    looked, of_file = [], split_names.of_file
    monkeypatch.setattr(split_names, "of_file", lambda name: looked.append(name) or of_file(name))
    splits.refuse_merging(found_of([pattern.format(at, at // 200) for at in range(30_000)]), "auto", [])
    assert 0 < len(looked) < 4000


def test_splits_are_found_behind_many_other_keys():
    found = found_of([*(f"annotations/{at}.json" for at in range(9000)), "images/train/1.jpg", "images/val/1.jpg"])
    with pytest.raises(tiercache.ConfigError, match="train, val"):
        splits.refuse_merging(found, "auto", [])


def test_one_shard_of_another_split_is_found_among_many():
    found = found_of([f"{at}_{'val' if at == 5432 else 'train'}.tar" for at in range(9000)])
    with pytest.raises(tiercache.ConfigError, match="train, val"):
        splits.refuse_merging(found, "auto", [])
    assert [len(splits.chosen(found, "auto", split).objects) for split in ("train", "val")] == [8999, 1]


def test_a_split_of_an_image_tree_is_its_folder(store, prefix):
    put_named(store, prefix, TREE)
    for format in ("auto", "imagefolder", "files"):
        with pytest.raises(tiercache.ConfigError, match="splits train, val"):
            tiercache.dataset(prefix, format)
    for name in ("val", "VAL", "validation"):
        assert everything(tiercache.dataset(prefix, split=name)) == everything(tiercache.dataset(prefix + "val/"))
    assert len(tiercache.dataset(prefix + "val/", split="val")) == 2
    merged = tiercache.dataset(prefix, split="all")
    assert (merged.classes, merged.keys) == (["cat", "dog"], TREE)
    assert [sample["label"] for sample in everything(merged)] == [0, 1, 0, 1]


def test_all_takes_every_folder_beside_the_splits(store, prefix):
    keys = sorted([*TREE, *(f"site{at}/eel/1.jpg" for at in range(40))])
    put_named(store, prefix, [*keys, "notes/empty/.keep", "notes/a.txt"])
    data = tiercache.dataset(prefix, split="all")
    assert (data.classes, data.keys) == (["cat", "dog", "eel"], keys)


def test_a_state_of_a_merged_image_tree_from_the_first_release_resumes_with_its_classes(store, prefix):
    put_named(store, prefix, TREE)
    data = tiercache.dataset(prefix, classes=["train", "val"])
    assert [sample["label"] for sample in everything(data)] == [0, 0, 1, 1]
    fingerprint = tiercache._formats.manifest.digest(
        "imagefolder", data.manifest.objects.digests, None, ["train", "val"]
    )
    assert Loader(data, 2).state_dict()["dataset"] == fingerprint


def test_split_folders_with_no_classes_give_no_labels(store, prefix):
    put_named(store, prefix, ["train2017/1.jpg", "val2017/2.jpg", "annotations/a.json"])
    assert everything(tiercache.dataset(prefix, split="val")) == [{"__key__": "2.jpg", "data": b"val2017/2.jpg"}]
    assert "label" not in tiercache.dataset(prefix, split="all")[-1]
    with pytest.raises(tiercache.DatasetError, match="train2017/ has no images in class folders"):
        tiercache.dataset(prefix, "imagefolder", split="all")


def test_a_class_called_train_is_no_split(store, prefix):
    put_named(store, prefix, ["apple/1.png", "train/1.png"])
    assert tiercache.dataset(prefix).classes == tiercache.dataset(prefix, split="all").classes == ["apple", "train"]
    with pytest.raises(tiercache.ConfigError, match="not divided into splits"):
        tiercache.dataset(prefix, split="train")


def test_what_the_user_spelled_out_is_no_accident(store, prefix):
    put(store, prefix, dict.fromkeys(["train/0.jsonl", "val/0.jsonl"], b'{"a": 1}\n'))
    for urls in (["train", "val"], ["{train,val}/"], ["{train,val}/*.jsonl"], ["train/0.jsonl", "val/0.jsonl"]):
        assert len(tiercache.dataset([prefix + url for url in urls])) == 2
    for glob in ("*", "*/*.jsonl", "**.jsonl"):
        with pytest.raises(tiercache.ConfigError, match="splits train, val"):
            tiercache.dataset(prefix + glob)
        assert len(tiercache.dataset(prefix + glob, split="val")) == 1


def test_tokens_and_partitions(tmp_path):
    for number, name in enumerate(["train", "val"]):
        (tmp_path / "table" / f"split={name}").mkdir(parents=True)
        pq.write_table(pa.table({"a": [number]}), tmp_path / "table" / f"split={name}" / "part-0.parquet")
        np.full(4, number, "u2").tofile(tmp_path / f"web_{name}_00000{number}.bin")
    assert everything(tiercache.dataset(tmp_path / "table", split="val")) == [{"a": 1, "split": "val"}]
    assert len(tiercache.dataset(tmp_path / "table", split="all")) == 2
    (sample,) = everything(tiercache.dataset(tmp_path, dtype="uint16", seq_len=4, split="val"))
    assert sample["tokens"].tolist() == [1] * 4


@pytest.mark.parametrize("name", ["mds-plain", "litdata-plain"])
def test_shards_with_an_index_in_each_split(tmp_path, name):
    source = Path(__file__).parents[1] / "formats/chunks" / name
    for split in ("train", "val"):
        shutil.copytree(source, tmp_path / split)
    with pytest.raises(tiercache.ConfigError, match="splits train, val"):
        tiercache.dataset(tmp_path, allow_pickle=True)
    sizes = [len(tiercache.dataset(tmp_path, split=split, allow_pickle=True)) for split in ("val", "all")]
    assert sizes == [len(tiercache.dataset(source, allow_pickle=True)) * times for times in (1, 2)]


def test_pickles_manifests_and_commands_keep_to_the_split(store, prefix, cli, tmp_path, make_node):
    put(store, prefix, {f"{name}-0.tar": tar_of([(f"{name}.txt", b"x")]) for name in ("train", "val")})
    pickled, path = pickle.dumps(tiercache.dataset(prefix, split="val")), tmp_path / "m.tiercache"
    make_node()
    assert pickle.loads(pickled).keys == ["val"]
    for command in (["index", "-o", path], ["estimate"], ["warm", "--format", "webdataset"]):
        refusal = cli(*command, prefix)
        assert "splits train, val" in refusal.err
        assert cli(*command, prefix, "--split", "val").code == 0
    assert tiercache.dataset(path).keys == tiercache.dataset(path, split="val").keys == ["val"]
    with pytest.raises(tiercache.ConfigError, match="no split 'train'"):
        tiercache.dataset(path, split="train")
    tiercache.dataset(prefix, split="all").save(path)
    assert len(tiercache.dataset(path)) == 2
    with pytest.raises(tiercache.ConfigError, match="more than the split val"):
        tiercache.dataset(path, split="val")

    def cached_shards():
        return json.loads(cli("warm", prefix, "--check", "--json").out)["cached_bytes"] / 10240

    for command, shards in (
        (["evict"], 0),
        (["warm", "--split", "val"], 1),
        (["warm"], 2),
        (["evict", "--split", "val"], 1),
    ):
        assert cli(*command, prefix).code == 0
        assert cached_shards() == shards


def test_pack_takes_one_split_or_all_with_their_real_classes(store, prefix, cli, tmp_path):
    put_named(store, prefix, TREE)
    assert "splits train, val" in cli("pack", prefix, tmp_path / "none").err
    for split, count in (("val", 2), ("all", 4)):
        assert cli("pack", prefix, tmp_path / split, "--split", split).code == 0
        data = tiercache.dataset(tmp_path / split / "manifest.tiercache")
        assert (len(data), data.classes) == (count, ["cat", "dog"])
    assert "has changed" in cli("pack", prefix, tmp_path / "val", "--split", "val", "--classes", "dog,cat").err
