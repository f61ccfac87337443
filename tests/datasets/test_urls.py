"""Which objects a URL, a pattern or a path means."""

import json
import os
from pathlib import Path

import pytest

import tiercache
from tests.datasets.helpers import everything, put, put_named
from tests.samples import tar_of
from tiercache._client.client import Client

pytestmark = pytest.mark.usefixtures("node")

TREE = [
    *("train/a/1.dat", "train/a/2.txt", "train/b/1.dat", "train/top.dat", "train_v2/a/1.dat", "v1.0/x"),
    *("odd/a[1].dat", "odd/a1.dat", "odd/{x,y}", "odd/x", "odd/y", "odd/what?#%20 +.dat", "set[0]/in.dat", "set0/no"),
]
TRAIN = ["a/1.dat", "a/2.txt", "b/1.dat", "top.dat"]
MEANINGS = [
    ("train/", TRAIN),
    ("train", TRAIN),
    ("v1.0", ["x"]),
    ("train/top.dat", ["top.dat"]),
    ("odd/x", ["x"]),
    ("train/*.dat", ["top.dat"]),
    ("train/*/", TRAIN[:3]),
    ("train/*/?.dat", ["a/1.dat", "b/1.dat"]),
    ("train/**/*.dat", ["a/1.dat", "b/1.dat", "top.dat"]),
    ("train/[!a]/1.dat", ["b/1.dat"]),
    ("train/{a,b}/1.dat", ["a/1.dat", "b/1.dat"]),
    ("train/{a..b}", TRAIN[:3]),
    ("odd/a[1].dat", ["a[1].dat"]),
    ("odd/a[0-9].dat", ["a1.dat"]),
    ("odd/{x,y}", ["{x,y}"]),
    ("odd/{y,x}", ["x", "y"]),
    ("odd/what?#%20 +.dat", ["what?#%20 +.dat"]),
    ("set[0]/", ["in.dat"]),
    (["train/top.dat", "train/b/", "train/b/1.dat", "train/a/*.txt"], ["a/2.txt", "b/1.dat", "top.dat"]),
]


@pytest.fixture(params=["s3", "path"])
def root(request, store, prefix, tmp_path):
    if request.param == "s3":
        put_named(store, prefix, TREE)
        return prefix
    for key in TREE:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_text(key)
    return f"{tmp_path}/"


def test_each_kind_of_url_means_its_objects(root):
    for written, keys in MEANINGS:
        urls = root + written if isinstance(written, str) else [root + one for one in written]
        samples = everything(tiercache.dataset(urls, "files"))
        assert [sample["__key__"] for sample in samples] == keys, written
        assert all(sample["data"].decode().endswith(sample["__key__"]) for sample in samples), written


def test_what_is_absent_is_named(root):
    for written, named in [
        ("Train/", "Train"),
        ("trai", "trai"),
        ("train/nope.dat", "nope.dat"),
        ("train/*.jpg", r"\*\.jpg"),
        ("train/{a,b,c}/1.dat", "c/1.dat"),
    ]:
        with pytest.raises(tiercache.NotFoundError, match=named):
            tiercache.dataset(root + written, "files")
    with pytest.raises(tiercache.NotFoundError, match="gone"):
        tiercache.dataset([root + "train/top.dat", root + "train/gone.dat", root + "odd/a1.dat"], "files")


def test_relative_paths_and_path_objects(tmp_path, monkeypatch):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/0.tar").write_bytes(tar_of([("a.txt", b"A")]))
    monkeypatch.chdir(tmp_path)
    for url in (Path("shards"), "shards/0.tar", "./shards/*.tar", [Path("shards/0.tar")], f"file://{tmp_path}/shards"):
        assert everything(tiercache.dataset(url)) == [{"__key__": "a", "txt": b"A"}]


@pytest.mark.parametrize("url", ["", [], None, 7, b"s3://data/", ["s3://data/", None]])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(tiercache.ConfigError, match="pass a URL"):
        tiercache.dataset(url)


def test_a_mistyped_url_and_a_missing_bucket_are_named():
    with pytest.raises(tiercache.NotFoundError, match="like s3://"):
        tiercache.dataset("s3:/data/train")
    with pytest.raises(tiercache.NotFoundError, match="no-such-bucket"):
        tiercache.dataset("s3://no-such-bucket/train/")


def test_clutter_changes_no_sample(store, prefix):
    clutter = ["_SUCCESS", ".DS_Store", "cat/._1.jpg", "cat/.1.jpg.crc", "README.md", "cat_$folder$", "Thumbs.db"]
    clutter += ["cat/.ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", "train.tiercache", ".gitattributes"]
    put_named(store, prefix, ["cat/1.jpg", "dog/2.JPEG", *clutter])
    put(store, prefix, dict.fromkeys(["", "cat/", "dog", "empty/"], b""))
    for format in ("auto", "files", "imagefolder"):
        assert tiercache.dataset(prefix, format).keys == ["cat/1.jpg", "dog/2.JPEG"]
    assert tiercache.dataset(prefix + "README.md", "files")[0]["data"] == b"README.md"


def test_an_empty_object_is_a_sample_unless_it_marks_a_folder(store, prefix):
    put(store, prefix, {"v1.0": b"", "v1.0/empty.dat": b""})
    assert everything(tiercache.dataset(prefix + "v1.0")) == [{"__key__": "empty.dat", "data": b""}]


def test_a_prefix_of_only_clutter_is_an_error(store, prefix):
    put_named(store, prefix, ["_SUCCESS"])
    with pytest.raises(tiercache.DatasetError, match="has no files samples"):
        tiercache.dataset(prefix)


def test_a_long_list_is_listed_rather_than_asked_for_one_by_one(store, prefix):
    keys = [f"{number:03d}.dat" for number in range(100)]
    put_named(store, prefix, keys)
    assert tiercache.dataset(prefix + key for key in keys[::-2]).keys == keys[1::2]
    assert store.totals() == {"get": 0, "head": 0, "list": 1, "bytes": 0}


def test_many_prefixes_do_not_each_hold_a_descriptor(store, prefix, monkeypatch):
    put_named(store, prefix, [f"{number}/1.jpg" for number in range(120)])
    counts, listing = [], Client.listing_file

    def counting(*arguments):
        counts.append(len(os.listdir("/proc/self/fd")))
        return listing(*arguments)

    monkeypatch.setattr(Client, "listing_file", counting)
    assert len(tiercache.dataset([f"{prefix}{number}/" for number in range(120)]).classes) == 120
    assert counts[-1] - counts[0] < 60


def test_a_signed_http_url_is_no_pattern_and_keeps_its_extension(unlisted):
    unlisted.objects["/a.tar?signature=1"] = tar_of([("a.txt", b"A")])
    assert everything(tiercache.dataset(unlisted.endpoint + "/a.tar?signature=1")) == [{"__key__": "a", "txt": b"A"}]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_names_and_braces_need_no_listing(scheme, node, unlisted):
    shards = {f"/open/s-{number:02d}.tar": tar_of([(f"{number}.txt", b"x")]) for number in range(40)}
    unlisted.objects |= shards | {"/open/plain": b"P", "/open/{odd}": b"O"}
    unlisted.objects["/open/sizes.json"] = json.dumps({path[6:]: 1 for path in shards}).encode()
    root = "s3://open/" if scheme == "s3" else unlisted.endpoint + "/open/"
    cache = node.connect(endpoint_url=unlisted.endpoint)

    braces = tiercache.dataset(root + "s-{00..39}.tar", cache=cache)
    assert braces.format.is_lazy
    assert braces.keys == [str(number) for number in range(40)]
    assert tiercache.dataset([root + path[6:] for path in shards], cache=cache).keys == braces.keys
    assert tiercache.dataset(root + "s-07.tar", cache=cache).keys == ["7"]
    assert tiercache.dataset(root + "plain", cache=cache)[0]["data"] == b"P"
    assert tiercache.dataset(root + "{odd}", cache=cache)[0]["data"] == b"O"
    with pytest.raises(tiercache.AccessError, match=r"s-40\.tar"):
        tiercache.dataset(root + "s-{00..40}.tar", cache=cache)
    for needs_listing in ("", "*.tar"):
        with pytest.raises(tiercache.AccessError, match="open"):
            tiercache.dataset(root + needs_listing, cache=cache)
