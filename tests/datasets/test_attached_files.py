"""`files=`: samples with the objects that their columns or keys name."""

import io
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiercache
from tests.datasets.helpers import everything, gets, put, put_named
from tests.helpers import warnings_in
from tests.samples import tar_of
from tiercache import ConfigError, DatasetError
from tiercache._datasets import attaching
from tiercache_adapters.numpy import Loader

IDS = ["007", "10", "3", "10", "é b"]
IMAGE = {"image": "images/{id}.jpg"}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [rows[0], *map(dict.values, rows)]).encode()


WRITERS = {"csv": csv, "jsonl": lines, "parquet": parquet, "json": lambda rows: json.dumps(rows).encode()}
ROWS = [{"id": id, "label": number} for number, id in enumerate(IDS)]
SAMPLES = [row | {"image": f"images/{row['id']}.jpg".encode()} for row in ROWS]


@pytest.fixture
def labelled(node, store, prefix):
    put_named(store, prefix, [f"images/{id}.jpg" for id in [*IDS, "unused"]])
    put(store, prefix, {f"train.{ending}": write(ROWS) for ending, write in WRITERS.items()})
    store.clear_log()
    return prefix


@pytest.mark.parametrize("ending", WRITERS)
def test_rows_keep_their_order_and_each_file_costs_one_get(labelled, store, ending):
    data = tiercache.dataset(f"{labelled}train.{ending}", files=IMAGE)
    assert not gets(store, ".jpg")
    with Loader(data, 2, shuffle=True) as loader:
        for batch in [*loader, *loader]:
            assert batch["label"].tolist() == batch["__index__"].tolist()
            assert batch["image"] == [SAMPLES[index]["image"] for index in batch["__index__"]]
    assert everything(data) == SAMPLES
    assert len(gets(store, ".jpg")) == 4
    assert store.totals()["head"] == (ending == "json")  # which might have been a manifest


def test_templates_take_formats_left_out_columns_and_other_folders(labelled, store):
    put_named(store, labelled, ["masks/0002.png", "v/1.10.txt", "v/1.1.txt"])
    put(store, labelled, {"t/a.csv": b"image,n,release,x\n./../images/3.jpg,2,1.10,y\n"})
    files = {"image": "{image}", "mask": labelled + "masks/{n:04d}.png", "notes": "../v/{release}.txt"}
    data = tiercache.dataset(labelled + "t/a.csv", files=files, columns=["x", "image"])
    assert data[0] == {"x": "y", "image": b"images/3.jpg", "mask": b"masks/0002.png", "notes": b"v/1.10.txt"}


def test_a_format_for_integers_takes_digits_and_whole_floats(labelled):
    for ids in (["07", None], [7.0, None]):
        for template in ("images/{id:03}.jpg", "images/{id:03d}.jpg"):
            data = tiercache.dataset(pa.table({"id": ids}), files={"image": labelled + template}, on_error="skip")
            assert data.column("image").tolist() == [b"images/007.jpg"]
    with pytest.raises(DatasetError, match=r"10\.0\.jpg is missing, and whole numbers that became floats.*\{id:d\}"):
        tiercache.dataset(pa.table({"id": [10.0, None]}), files={"image": labelled + "images/{id}.jpg"})
    for id in (3.5, 2.0**53, "x"):
        with pytest.raises(ConfigError, match="its id is"):
            tiercache.dataset(pa.table({"id": [id]}), files={"image": labelled + "images/{id:d}.jpg"})


def test_each_table_has_its_own_folder(node, store, prefix):
    put(store, prefix, {f"{site}/t.csv": b"id\n1\n" for site in "ab"})
    put_named(store, prefix, ["a/images/1.jpg", "b/images/1.jpg"])
    data = tiercache.dataset(prefix + "*/t.csv", files=IMAGE)
    assert [sample["image"] for sample in everything(data)] == [b"a/images/1.jpg", b"b/images/1.jpg"]


def test_stem_pairs_files_with_files_and_with_members_of_tars(node, store, prefix):
    put_named(store, prefix, ["i/cat/a.b.jpg", "i/dog/c.png", "m/cat/a.b.png", "m/dog/c.png", "m/k.png"])
    put(store, prefix, {"0.tar": tar_of([("k.jpg", b"x")])})
    files = {"mask": prefix + "m/{stem}.png"}
    assert tiercache.dataset(prefix + "i/", "files", files=files)[0] == {
        "__key__": "cat/a.b.jpg",
        "data": b"i/cat/a.b.jpg",
        "mask": b"m/cat/a.b.png",
    }
    data = tiercache.dataset(prefix + "i/", files={"mask": "../m/{stem}.png"})
    with Loader(data, 2) as loader:
        (batch,) = loader
    assert (data.classes, batch["label"].tolist(), batch["mask"][1]) == (["cat", "dog"], [0, 1], b"m/dog/c.png")
    assert tiercache.dataset(prefix + "0.tar", files=files)[0] == {"__key__": "k", "jpg": b"x", "mask": b"m/k.png"}


def test_files_that_lie_beside_their_samples_are_no_samples(node, store, prefix):
    put_named(store, prefix, [f"{number}{ending}" for number in "12" for ending in (".jpg", ".txt", "_mask.png")])
    data = tiercache.dataset(prefix, "files", files={"caption": "{stem}.txt", "mask": "{stem}_mask.png"})
    assert (data.keys, data.skipped) == (["1.jpg", "2.jpg"], [])
    assert data[1] == {"__key__": "2.jpg", "data": b"2.jpg", "caption": b"2.txt", "mask": b"2_mask.png"}
    with pytest.raises(ConfigError, match="with a glob"):
        tiercache.dataset(prefix + "?.*", "files", files={"caption": "{stem}.txt", "image": "{stem}.jpg"})


def test_values_that_a_manifest_cannot_hold_are_read_from_the_table(labelled, store):
    rows = [row | {"blob": {"bytes": bytes([row["label"]])}} for row in ROWS]
    put(store, labelled, {"blobs.parquet": parquet(rows)})
    with Loader(tiercache.dataset(labelled + "blobs.parquet", files=IMAGE), 5, shuffle=True) as loader:
        (batch,) = loader
    assert batch["blob"] == [rows[index]["blob"] for index in batch["__index__"]]
    assert batch["image"] == [SAMPLES[index]["image"] for index in batch["__index__"]]


def test_a_missing_file_is_named_with_its_row_or_left_out_and_counted(labelled, store, caplog):
    put(store, labelled, {"a.csv": b"id,label\n3,0\n07,1\n,2\n10,3\n"})
    with pytest.raises(DatasetError, match=r"row 1, .*a\.csv:1.*images/07\.jpg is missing.*images/007\.jpg.*2 of 4"):
        tiercache.dataset(labelled + "a.csv", files=IMAGE)
    data = tiercache.dataset(labelled + "a.csv", files=IMAGE, on_error="skip")
    assert [(sample["label"], sample["image"]) for sample in everything(data)] == [
        (0, b"images/3.jpg"),
        (3, b"images/10.jpg"),
    ]
    assert (len(data.skipped), data.keys) == (2, ["a.csv:0", "a.csv:3"])
    assert "id is empty" in data.skipped[1]
    assert "left 2" in warnings_in(caplog)[0]
    with pytest.raises(DatasetError, match="check the template"):
        tiercache.dataset(labelled + "a.csv", files={"image": "images/{id}.png"}, on_error="skip")
    put_named(store, labelled, ["images/07.jpg"])
    assert len(tiercache.dataset(labelled + "a.csv", files=IMAGE, on_error="skip")) == 3


@pytest.mark.parametrize(
    ("template", "value", "message"),
    [
        ("images/1.jpg", "1", "names no column"),
        ("images/{}.jpg", "1", "names no column"),
        ("images/{pth}.jpg", "1", "names no column.*did you mean 'path'"),
        ("images/{stem}.jpg", "1", "names no column"),
        ("{path.__class__}", "1", "names no column"),
        ("images/{path", "1", "not valid"),
        ("{path:05d}", "x", "row 1.*'x'"),
        ("{local}/{path}", "a", "local disk"),
        ("file://{local}/{path}", "a", "local disk"),
        ("~/{path}", "a", "local disk"),
        ("{path}", "{local}/a", "row 1.*local disk"),
        ("{path}", "file://{local}/a", "row 1.*local disk"),
        ("{path}", "local://{local}/a", "row 1.*local disk"),
        ("file{path}", "://{local}/a", "row 1.*local disk"),
        ("{path}", "~/a", "row 1.*local disk"),
        ("images/{path}", "../../../../..{local}/a", "row 1.*climbs out"),
        ("{path}", "http://127.0.0.1/a?sig=secret", r"row 1.*a\?<signature> is signed"),
    ],
)
def test_templates_and_values_that_are_refused(node, store, prefix, tmp_path, template, value, message):
    (tmp_path / "a").write_bytes(b"private")
    put(store, prefix, {"t.jsonl": lines([{"path": 1}, {"path": value.replace("{local}", str(tmp_path))}])})
    with pytest.raises(ConfigError, match=message):
        tiercache.dataset(prefix + "t.jsonl", files={"x": template.replace("{local}", str(tmp_path))}, on_error="skip")


def test_a_local_table_may_name_local_paths_and_urls(labelled, tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    paths = ["a", str(tmp_path / "a"), labelled + "images/3.jpg"]
    (tmp_path / "t.json").write_bytes(lines({"path": path} for path in paths))
    data = tiercache.dataset(tmp_path / "t.json", files={"x": "{path}"})
    assert data.column("x").tolist() == [b"a", b"a", b"images/3.jpg"]


def test_a_few_rows_of_a_huge_folder_do_not_list_it(node, store, prefix):
    bucket = store.invent("attached", 10_000_000)
    names = ["class-00000/0000000001.jpg", "class-00900/0009000000.jpg", "class-00900/absent.jpg"]
    names += [f"class-00500/{5_000_000 + number:010d}.jpg" for number in range(40)]
    put(store, prefix, {"t.csv": "\n".join(["name", *names]).encode()})
    data = tiercache.dataset(prefix + "t.csv", files={"x": bucket + "{name}"}, on_error="skip")
    assert (len(data), data[1]["x"]) == (42, bytes(range(100)))
    assert store.totals()["head"] == 3
    assert store.totals()["list"] < 8


def test_a_long_tables_folder_is_listed_once_while_it_is_read(labelled, store, monkeypatch):
    monkeypatch.setattr(attaching, "_MANY_ROWS", 1)
    put(store, labelled, {"whole.csv": csv([{"url": f"{labelled}images/3.jpg"}])})
    assert everything(tiercache.dataset(labelled + "train.csv", files=IMAGE)) == SAMPLES
    assert store.totals()["list"] == 2  # the table, and its files
    for template in ("{url}", "s3://{url:.0}" + labelled.removeprefix("s3://") + "images/3.jpg"):
        assert tiercache.dataset(labelled + "whole.csv", files={"x": template})[0]["x"] == b"images/3.jpg"


def test_a_store_that_cannot_be_listed(node, unlisted):
    unlisted.objects |= {"/d/t.csv": b"id\n1\n2\n", "/d/images/2.jpg": b"two"}
    with pytest.raises(DatasetError, match=r"images/1\.jpg is missing, or may not be read"):
        tiercache.dataset(unlisted.endpoint + "/d/t.csv", files=IMAGE)
    assert tiercache.dataset(unlisted.endpoint + "/d/t.csv", on_error="skip", files=IMAGE)[0]["image"] == b"two"


def test_manifests_mixes_and_pickles(labelled, store, tmp_path, make_node):
    store.delete(labelled + "images/3.jpg")
    data = tiercache.dataset(labelled + "train.csv", files=IMAGE, on_error="skip")
    mixed = tiercache.mix([(data.select([3, 0]), 1), (tiercache.dataset(pa.Table.from_pylist(ROWS[:2])), 1)])
    expected, pickled = everything(mixed), pickle.dumps(mixed)
    assert len(pickle.dumps(data)) < 1000
    mixed.save(tmp_path / "mix.tiercache")
    data.save(tmp_path / "data.tiercache")
    make_node()
    store.clear_log()
    saved = tiercache.dataset(tmp_path / "data.tiercache", files=IMAGE)
    assert (everything(saved), saved.skipped) == (SAMPLES[:2] + SAMPLES[3:], data.skipped)
    assert [request.url.rpartition(".")[2] for request in store.log()] == ["jpg"] * 3
    assert everything(tiercache.dataset(tmp_path / "mix.tiercache")) == everything(pickle.loads(pickled)) == expected


def test_a_state_fits_only_the_same_files(labelled, store):
    with Loader(tiercache.dataset(labelled + "train.csv", files=IMAGE), 2) as loader:
        state = loader.state_dict()
    put(store, labelled, {"more.csv": csv([{"id": "unused", "label": 0}, *ROWS])})
    more = tiercache.dataset(labelled + "more.csv", files=IMAGE)  # whose files include all the earlier ones
    with Loader(more, 2) as loader, pytest.raises(tiercache.StateError):
        loader.load_state_dict(state)
    assert more.shards() is None
    store.put(labelled + "images/3.jpg", b"new")
    with Loader(tiercache.dataset(labelled + "train.csv", files=IMAGE), 2) as loader:
        with pytest.raises(tiercache.StateError):
            loader.load_state_dict(state)
        assert b"new" in [image for batch in loader for image in batch["image"]]


def test_the_commands_take_files(labelled, store, cli, tmp_path):
    dataset, manifest = (labelled + "train.csv", "--files", "image=images/{id}.jpg"), tmp_path / "a.tiercache"
    estimate = json.loads(cli("estimate", *dataset, "--json").out)
    assert (estimate["samples"], gets(store, ".jpg")) == (5, [])
    assert cli("warm", *dataset, "--check").code == 1
    assert cli("warm", *dataset).code == 0
    assert len(gets(store, ".jpg")) == 4
    assert "5 samples in 4 objects" in cli("index", *dataset, "-o", manifest).out
    assert cli("warm", manifest, "--check").code == 0
    assert everything(tiercache.dataset(manifest)) == SAMPLES
    assert cli("evict", manifest).code == 0
    assert json.loads(cli("warm", manifest, "--check", "--json").out)["cached_bytes"] == 0
    assert "image=images" in cli("warm", dataset[0], "--files", "images/{id}.jpg").err


def test_an_estimate_counts_a_table_of_large_rows_beside_its_files(node, store, prefix, cli, tmp_path):
    rows = [{"id": number, "blob": random.randbytes(1000)} for number in range(60)]
    put(store, prefix, {"t.parquet": parquet(rows)} | {f"images/{number}.jpg": bytes(9000) for number in range(60)})
    tiercache.dataset(prefix + "t.parquet", files=IMAGE).save(tmp_path / "a.tiercache")
    report = json.loads(cli("estimate", tmp_path / "a.tiercache", "--epochs", 1, "--json").out)
    assert report["requests"] == pytest.approx(61, abs=2)
    tiercache.dataset(pa.Table.from_pylist(rows)).save(tmp_path / "b.tiercache")
    assert "makes no request" in cli("estimate", tmp_path / "b.tiercache").err


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_hugging_face_metadata_needs_no_option(node, store, prefix, caplog, ending):
    rows = [{"file_name": name, "mask_file_name": "m.png", "text": name.upper()} for name in ("x/2.jpg", "1.jpg")]
    for split in ("train", "test"):
        put_named(store, prefix, [f"{split}/{name}" for name in ("1.jpg", "x/2.jpg", "m.png", "stray.jpg")])
        put(store, prefix, {f"{split}/metadata.{ending}": WRITERS[ending](rows), "README.md": b"notes"})
    first = rows[0] | {"__key__": "x/2.jpg", "image": b"train/x/2.jpg", "mask": b"train/m.png"}
    assert tiercache.dataset(prefix + "train/")[0] == first
    assert "stray.jpg" in warnings_in(caplog)[0]
    assert (
        tiercache.dataset(prefix, split="train")[0] == tiercache.dataset(f"{prefix}train/metadata.{ending}")[0] == first
    )
    assert tiercache.dataset(prefix, split="all").keys == ["test/x/2.jpg", "test/1.jpg", "train/x/2.jpg", "train/1.jpg"]
    with pytest.raises(ConfigError, match="splits"):
        tiercache.dataset(prefix)
    assert len(tiercache.dataset(prefix + "train/", format="files")) == 5


def test_one_metadata_file_above_the_splits_and_files_beside_it(node, store, prefix):
    put_named(store, prefix, ["d/train/a.wav", "d/test/b.wav", "t/train/a.txt", "t/test/b.txt"])
    put(store, prefix, {"d/metadata.csv": b"file_name,speaker\ntest/b.wav,1\ntrain/a.wav,2\n"})
    data = tiercache.dataset(prefix + "d/", split="train", files={"text": "../t/{stem}.txt"})
    assert [(sample["speaker"], sample["audio"], sample["text"]) for sample in everything(data)] == [
        (2, b"d/train/a.wav", b"t/train/a.txt")
    ]


def test_other_metadata_files_change_nothing(node, store, prefix):
    put(store, prefix, {"cat/1.jpg": b"1", "dog/2.jpg": b"2", "metadata.csv": b"name,age\n1.jpg,3\n"})
    assert tiercache.dataset(prefix).classes == ["cat", "dog"]


def test_a_dict_of_columns_is_not_taken_for_paths(node):
    with pytest.raises(ConfigError, match=r"cannot open a dict.*pyarrow\.table"):
        tiercache.dataset({"id": ["007"]}, files=IMAGE)


def test_a_table_in_memory(labelled, tmp_path, monkeypatch):
    table = pa.Table.from_pylist([row | {"score": None if row["label"] else 0.5} for row in ROWS])
    data = tiercache.dataset(table, files={"image": labelled + "images/{id}.jpg"}, columns=["label"])
    with Loader(pickle.loads(pickle.dumps(data)), 5) as loader:
        (batch,) = loader
    assert (batch["label"].dtype, batch["image"]) == (np.int64, [sample["image"] for sample in SAMPLES])
    assert "id" not in batch
    streamed = tiercache.dataset(table.to_reader(max_chunksize=2))
    assert (everything(streamed), streamed.fingerprint) == (table.to_pylist(), tiercache.dataset(table).fingerprint)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "007").write_bytes(b"here")
    assert tiercache.dataset(table[:1], files={"x": "{id}"})[0]["x"] == b"here"
    with pytest.raises(DatasetError, match="no rows"):
        tiercache.dataset(table[:0])
    with pytest.raises(ConfigError, match="no option 'split'"):
        tiercache.dataset(table, split="train")
