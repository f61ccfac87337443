"""`tiercache pack`, to a folder and to the store."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tarfile

import pytest
import webdataset
from click.testing import CliRunner

import tiercache
from tests.samples import image_of, payload, put_files
from tiercache._cli.main import cli

DIES_IN_THE_FOURTH_SHARD = """
import os, sys
from tiercache._cli.main import cli
from tiercache._tools.packing.shards import PackedMember

headers, header = iter(range(7)), PackedMember.header
PackedMember.header = lambda self: os.kill(os.getpid(), 9) if next(headers, None) is None else header(self)
cli(["pack", *sys.argv[1:]])
"""


def pack(*arguments):
    result = CliRunner().invoke(cli, ["pack", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(node, url):
    cache = node.connect(metadata_ttl=0)
    return {info.url[len(url) :]: cache.read(info.url) for info in cache.list(url)}


def shards_in(node, url):
    return {name: data for name, data in contents(node, url).items() if name.endswith(".tar")}


def requested(store, operation, prefix):
    return [r.url[len(prefix) :] for r in store.log() if r.operation == operation and r.url.startswith(prefix)]


def test_an_image_folder_keeps_its_labels_and_classes(node, store, prefix, tmp_path):
    images = {f"{name}/{name}.{n}.JPEG": image_of(10 * len(name) + n) for name in ("cat", "zebra") for n in range(10)}
    store.put_many({prefix + key: data for key, data in (images | {"notes.txt": b"", "cat/.DS_Store": b"x"}).items()})
    output = pack(prefix, "-o", tmp_path, "--samples-per-shard", 8)
    assert "20 samples of imagefolder into 3 shards" in output
    assert "left out 1 files" in output
    paths = sorted(map(str, tmp_path.glob("*.tar")))
    theirs = list(webdataset.WebDataset(paths, shardshuffle=False))
    assert {sample["__key__"].replace("%2E", ".") + ".JPEG": sample["jpeg"] for sample in theirs} == images
    labels = [int(sample["cls"]) for sample in theirs]
    assert labels == [int(sample["__key__"].startswith("zebra")) for sample in theirs] != sorted(labels)
    with tarfile.open(paths[2]) as archive:
        assert archive.getnames()[-2:] == [theirs[-1]["__key__"] + extension for extension in (".JPEG", ".cls")]
    data = tiercache.dataset(tmp_path / "manifest.tiercache")
    assert data.classes == json.loads((tmp_path / "classes.json").read_text()) == ["cat", "zebra"]
    expected = [{name: sample[name] for name in ("__key__", "jpeg", "cls")} for sample in theirs]
    assert list(data) == list(tiercache.dataset(tmp_path)) == expected
    assert data.fingerprint == tiercache.dataset(tmp_path, on_error="skip").fingerprint


def test_captions_beside_images_are_kept(node, prefix, tmp_path):
    (tmp_path / "part").mkdir()
    for name, data in {"a.jpg": b"A", "a.txt": b"", "a-b.jpg": b"B", "a-b.txt": b"b"}.items():
        (tmp_path / "part" / name).write_bytes(data)
    pack(tmp_path, prefix.rstrip("/"), "--no-shuffle")
    assert list(tiercache.dataset(prefix + "manifest.tiercache")) == [
        {"__key__": "part/a-b", "jpg": b"B", "txt": b"b"},
        {"__key__": "part/a", "jpg": b"A", "txt": b""},
    ]


def test_the_seed_decides_the_bytes_and_the_source_is_only_read(node, store, prefix, tmp_path):
    files = put_files(store, f"{prefix}in/", 43, 3000)
    for url, seed in ((f"{prefix}in2/", 1), (tmp_path, 1), (f"{prefix}other/", 2)):
        pack(f"{prefix}in", url, "--shard-size", "50KiB", "--seed", seed)
    assert sorted(requested(store, "get", f"{prefix}in/")) == list(files)
    assert not requested(store, "put", f"{prefix}in/")
    assert not [name for name in requested(store, "get", prefix) if name.endswith(".tar")]
    shards = shards_in(node, f"{prefix}in2/")
    assert shards == shards_in(node, f"file://{tmp_path}/") != shards_in(node, f"{prefix}other/")
    assert list(map(len, shards.values())) == [51200, 51200, 51200, 10240]
    assert {s["__key__"] + ".dat": s["dat"] for s in tiercache.dataset(f"{prefix}in2/")} == files


def test_a_shard_of_many_pieces_survives_refusals(node, store, prefix):
    data = payload("large", 9_000_001)
    store.put(f"{prefix}in/a.bin", data)
    store.configure(error_share=0.4, seed=1)
    pack(f"{prefix}in/", f"{prefix}out/", "--shard-size", "1MB")
    store.reset()
    assert list(tiercache.dataset(f"{prefix}out/manifest.tiercache")) == [{"__key__": "a", "bin": data}]


def test_its_manifest_serves_any_choice_of_fields(node, store, prefix, tmp_path):
    images = {"cat/1.jpg": b"a", "cat/2.bmp": b"b", "dog/3.png": b"c"}
    store.put_many({prefix + key: data for key, data in images.items()})
    pack(prefix, tmp_path, "--samples-per-shard", 2, "--no-shuffle")
    saved, fields = tmp_path / "manifest.tiercache", {"image": "jpg;png", "label": "cls"}
    with pytest.raises(tiercache.DatasetError, match=r"shard-000000\.tar, the sample cat/2 has no jpg or png"):
        tiercache.dataset(saved, fields=fields)
    data = pickle.loads(pickle.dumps(tiercache.dataset(saved, fields=fields, on_error="skip")))
    assert [tuple(sample.values()) for sample in data] == [("cat/1", b"a", b"0"), ("dog/3", b"c", b"1")]
    assert (list(data[0]), data.classes, len(data.skipped)) == (["__key__", "image", "label"], ["cat", "dog"], 1)
    assert data.fingerprint == tiercache.dataset(tmp_path, fields=fields, on_error="skip").fingerprint


@pytest.mark.slow
def test_after_kill_9_only_the_rest_is_done(make_node, store, prefix):
    node, out = make_node(disk_limit="0"), f"{prefix}out/"
    files = put_files(store, f"{prefix}in/", 24)
    arguments = [f"{prefix}in/", out, "--samples-per-shard", "2"]
    assert subprocess.run([sys.executable, "-c", DIES_IN_THE_FOURTH_SHARD, *arguments]).returncode == -signal.SIGKILL
    node.kill()
    store.reset()
    done = shards_in(node, out)
    assert len(done) == 3
    pack(*arguments)
    assert not done.keys() & requested(store, "put", out)
    assert len(requested(store, "get", f"{prefix}in/")) == 24 - 2 * len(done)
    assert {s["__key__"] + ".dat": s["dat"] for s in tiercache.dataset(out + "manifest.tiercache")} == files
    store.clear_log()
    assert "0 of them written now" in pack(*arguments)
    assert not requested(store, "put", prefix)


def test_cut_missing_and_partial_files_are_mended(node, store, prefix, tmp_path):
    files = put_files(store, prefix, 6)
    pack(prefix, tmp_path, "--samples-per-shard", 2)
    names = sorted(os.listdir(tmp_path))
    (tmp_path / "shard-000000.tar").unlink()
    os.truncate(tmp_path / "shard-000002.tar", 1000)
    (tmp_path / ".0123456789abcdef.tiercache").write_bytes(b"half a shard")
    assert "2 of them written now" in pack(prefix, tmp_path, "--samples-per-shard", 2)
    assert sorted(os.listdir(tmp_path)) == names
    assert {s["__key__"] + ".dat": s["dat"] for s in tiercache.dataset(tmp_path / "manifest.tiercache")} == files


def test_a_changed_source_or_option_is_refused(node, store, prefix):
    source, out = f"{prefix}in/", f"{prefix}out/"
    put_files(store, source, 4)
    pack(source, out)
    before = contents(node, out)
    for flags, message in {
        "--seed=1": "seed 0, not 1",
        "--shard-size=1MB": "shard_size",
        "--no-shuffle": "seed",
    }.items():
        with pytest.raises(tiercache.ConfigError, match=message):
            pack(source, out, flags)
    store.put(f"{source}00001.dat", payload("new", 1000))
    with pytest.raises(tiercache.ConfigError, match="source that has changed"):
        pack(source, out)
    assert contents(node, out) == before


@pytest.mark.parametrize("name", ["shard-000000.tar", "train.tar", "pack.json", "sizes.json"])
def test_the_files_of_others_are_never_overwritten(node, store, prefix, name):
    store.put_many({f"{prefix}in/a.txt": b"a", f"{prefix}out/{name}": b"theirs"})
    with pytest.raises(tiercache.ConfigError, match=f"has {name}, which is not from tiercache pack"):
        pack(f"{prefix}in/", f"{prefix}out/")
    assert contents(node, f"{prefix}out/") == {name: b"theirs"}


def test_a_destination_inside_the_source_is_refused(node, store, prefix, tmp_path):
    store.put(f"{prefix}a.txt", b"a")
    (source := tmp_path / "in").mkdir()
    (source / "a.txt").write_bytes(b"a")
    (tmp_path / "link").symlink_to(source)
    for pair in [
        (prefix, prefix.rstrip("/")),
        (f"{prefix}*.txt", f"{prefix}out/"),
        (prefix, prefix.replace("s3:", "s3a:") + "out"),
        (source, tmp_path / "link" / "out"),
    ]:
        with pytest.raises(tiercache.ConfigError, match="inside the source"):
            pack(*pair)
    assert (os.listdir(source), requested(store, "put", prefix)) == (["a.txt"], [])


def test_one_file_is_no_source(node, store, prefix, tmp_path):
    store.put(f"{prefix}train.tiercache", b"a")
    with pytest.raises(tiercache.ConfigError, match="is one file"):
        pack(f"{prefix}train.tiercache", tmp_path)


@pytest.mark.parametrize("arguments", [[], ["a", "-o", "b"], ["a", "--shard-size", "0"], ["a", "--format", "tokens"]])
def test_misuse(node, prefix, arguments):
    assert CliRunner().invoke(cli, ["pack", prefix, *arguments]).exit_code == 2
