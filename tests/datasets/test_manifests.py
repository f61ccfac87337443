"""Saved manifests, and `tiercache index`."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import everything, gets, keys_of, npy_of, put, put_named
from tests.helpers import lose_data
from tests.samples import put_files, put_shards
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")


def test_a_manifest_opens_on_a_new_node_with_no_listing_and_no_scan(store, prefix, tmp_path, make_node):
    put_shards(store, prefix + "tars/", [3, 4])
    put_named(store, prefix + "images/", ["cat/1.jpg", "dog/1.jpg"])
    store.put(prefix + "text/a.npy", npy_of(np.arange(8)))
    shards, images = tiercache.dataset(prefix + "tars/"), tiercache.dataset(prefix + "images/")
    datasets = [shards, images, shards.select([5, 0]), tiercache.mix([(shards.select([1, 6]), 1), (images, 3)])]
    expected = [everything(data) for data in datasets]
    for number, data in enumerate(datasets):
        data.save(tmp_path / "new" / f"{number}")
        data.save(f"{prefix}{number}.tiercache")
    tiercache.dataset(prefix + "text/", seq_len=4).save(f"file://{tmp_path}/text")
    shards.save(prefix + "manifest")
    put_shards(store, prefix + "tars/late-", [1])

    make_node()
    store.clear_log()
    local = [tiercache.dataset(tmp_path / "new" / f"{number}") for number in range(4)]
    text = tiercache.dataset(str(tmp_path / "text"))
    assert store.log() == []
    stored = [tiercache.dataset(f"{prefix}{number}.tiercache") for number in range(4)]
    assert tiercache.dataset(prefix + "manifest").keys == shards.keys
    assert gets(store, ".tar") == []
    for opened in (local, stored, pickle.loads(pickle.dumps(local))):
        assert [everything(data) for data in opened] == expected
        assert [data.fingerprint for data in opened] == [data.fingerprint for data in datasets]
    assert local[1].classes == ["cat", "dog"]
    assert text[1]["tokens"].tolist() == [4, 5, 6, 7]
    assert store.totals()["list"] == 0


def test_a_manifest_names_what_changed(store, prefix, tmp_path):
    files = put_files(store, prefix, 3)
    tiercache.dataset(prefix).save(tmp_path / "m")
    store.put(prefix + "00001.dat", bytes(1000))
    store.delete(prefix + "00002.dat")
    data = tiercache.dataset(tmp_path / "m")
    assert data[0]["data"] == files["00000.dat"]
    with pytest.raises(tiercache.ObjectChangedError, match=r"00001\.dat"):
        data[1]
    with pytest.raises(tiercache.StoreError, match=r"00002\.dat"):
        data[2]


@pytest.fixture
def saved(store, prefix, tmp_path):
    put_files(store, prefix + "data/", 3)
    tiercache.dataset(prefix + "data/").save(tmp_path / "whole")
    return (tmp_path / "whole").read_bytes()


def test_a_flipped_bit_anywhere_says_that_the_manifest_is_damaged(saved, tmp_path):
    for bit in [*range(32 * 8), *range(32 * 8, len(saved) * 8, 101)]:
        damaged = bytearray(saved)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / "flipped").write_bytes(damaged)
        with pytest.raises(tiercache.DatasetError, match=r"flipped .*damaged"):
            tiercache.dataset(tmp_path / "flipped", "files")


def test_a_cut_or_overwritten_manifest_does_not_pass_for_data(saved, store, prefix, tmp_path):
    cases = [saved[:3], saved[:20], saved[:200], saved[:-1], saved + b"\n", b"X" + saved[1:], bytes(128) + saved[128:]]
    for number, damaged in enumerate(cases):
        (tmp_path / "m").write_bytes(damaged)
        store.put(f"{prefix}{number}.lock", damaged)
        for url in (tmp_path / "m", f"{prefix}{number}.lock"):
            for format in ("auto", "files"):
                with pytest.raises(tiercache.DatasetError, match="damaged"):
                    tiercache.dataset(url, format)
    for number, damaged in enumerate([b"", bytes(len(saved))]):
        (tmp_path / "m").write_bytes(damaged)
        store.put(f"{prefix}{number}.tiercache", damaged)
        for url in (tmp_path / "m", f"{prefix}{number}.tiercache"):
            with pytest.raises(tiercache.DatasetError, match="damaged"):
                tiercache.dataset(url)


def test_options_must_agree_with_the_manifest(store, prefix, tmp_path):
    store.put(prefix + "a.bin", bytes(16))
    tiercache.dataset(prefix, dtype="uint16", seq_len=4).save(path := tmp_path / "m.tiercache")
    assert len(tiercache.dataset(path, "tokens", dtype=np.uint16, seq_len=4)) == 2
    with pytest.raises(tiercache.ConfigError, match="another seq_len"):
        tiercache.dataset(path, seq_len=8)
    with pytest.raises(tiercache.ConfigError, match="is of tokens, not files"):
        tiercache.dataset(path, "files")
    with pytest.raises(tiercache.ConfigError, match=r"tiercache\.mix"):
        tiercache.dataset([path, path])
    with pytest.raises(tiercache.ConfigError, match="cannot write the manifest"):
        tiercache.dataset(path).save(path / "inside")


def test_index_saves_the_true_counts_and_every_offset(store, prefix, tmp_path, cli):
    keys = put_shards(store, prefix, [2, 3])
    store.put(prefix + "sizes.json", b'{"shard-0000.tar": 9, "shard-0001.tar": 9}')
    result = cli("index", prefix, "--fields", "label=cls", "-o", prefix + "m.tiercache")
    assert (result.code, result.out) == (0, f"saved {prefix}m.tiercache: 5 samples in 2 objects\n")
    assert cli("evict", prefix).code == 0
    data = tiercache.dataset(prefix + "m.tiercache")
    assert not data.format.is_lazy
    assert (data.keys, data[4]) == (keys, {"__key__": keys[4], "label": b"1"})


def test_index_goes_on_where_it_stopped(store, prefix, tmp_path, cli, make_node):
    node = make_node()
    keys = put_shards(store, prefix, [2] * 4)
    store.configure(denied=[prefix + "shard-0003"])
    result = cli("index", prefix, "-o", tmp_path / "m")
    assert (result.code, "shard-0003" in result.err, (tmp_path / "m").exists()) == (1, True, False)
    lose_data(node)
    store.reset()
    assert cli("index", prefix, "-o", tmp_path / "m").code == 0
    assert [request.url for request in gets(store)] == [prefix + "shard-0003.tar"]
    assert tiercache.dataset(tmp_path / "m").keys == keys


def test_merged_parts_are_the_manifest_that_one_machine_makes(store, prefix, tmp_path, cli):
    put_shards(store, prefix, [2, 3, 1, 4, 2])
    store.put(prefix + "shard-0000.tar", b"the whole of part 0 is damaged")
    parts = [f"{prefix}part-{number}.tiercache" for number in range(3)]
    for number, part in enumerate(parts):
        store.clear_log()
        assert cli("index", prefix, "--on-error", "skip", "--part", f"{number}/3", "-o", part).code == 0
        assert len(gets(store)) == [1, 2, 2][number]
    assert cli("index", prefix, "--on-error", "skip", "-o", tmp_path / "whole").code == 0
    for urls in (parts[::-1], [prefix + "part-*.tiercache"]):
        assert cli("index", "--merge", *urls, "-o", tmp_path / "merged").code == 0
        assert (tmp_path / "merged").read_bytes() == (tmp_path / "whole").read_bytes()

    with pytest.raises(tiercache.DatasetError, match="one of 3 parts"):
        tiercache.dataset(parts[1])
    assert cli("index", prefix, "--part", "1/2", "-o", tmp_path / "other").code == 0
    for arguments, code, message in [
        (["--merge", parts[0], parts[2]], 1, "1 are missing"),
        (["--merge", *parts, tmp_path / "other"], 1, "different data or options"),
        (["--merge", tmp_path / "whole"], 1, "not a part"),
        (["--merge", prefix + "shard-0001.tar"], 2, "not a manifest"),
        (["--merge", prefix, "--part", "0/2"], 2, "only one"),
        ([prefix, "--part", "3/3"], 2, "counting from 0"),
        ([prefix, "--part", "0/9"], 2, "use fewer"),
        ([], 2, "name a URL"),
    ]:
        result = cli("index", *arguments, "-o", tmp_path / "never")
        assert (result.code, message in result.err) == (code, True), result.err
    assert not (tmp_path / "never").exists()


def put_first_release_data(store):
    root = "s3://data/first-release/"
    put_shards(store, root + "tars/", [2, 1], size=4)
    put_named(store, root + "images/", ["cat/1.jpg", "dog/1.jpg"])
    put(store, root, {"text/a.bin": bytes(range(8)), "files/a.txt": b"A"})
    return root


def test_a_manifest_of_version_1_still_opens(store):
    """The file is a mix of every format, a selection and lazy shards. Never write it again."""
    put_first_release_data(store)
    data = tiercache.dataset(Path(__file__).parent / "version-1.tiercache")
    lazy, shards, images, text, files = data.parts()
    assert lazy.keys == ["s0000-00000", "s0000-00001", "s0001-00000"]
    assert [sample["cls"] for sample in everything(lazy)] == [b"0", b"0", b"1"]
    assert everything(shards) == [{"__key__": "s0001-00000", "label": b"1"}, {"__key__": "s0000-00000", "label": b"0"}]
    assert (images.classes, images[1]) == (["cat", "dog"], {"__key__": "dog/1.jpg", "image": b"dog/1.jpg", "label": 1})
    assert text[1]["tokens"].tolist() == [4, 5, 6, 7]
    assert everything(files) == [{"__key__": "a.txt", "data": b"A"}]
    assert len(everything(data)) == 15
    # A checkpoint that was made with the manifest also resumes on the same objects, opened afresh.
    state = Loader(lazy, 2).state_dict() | {"position": 2}
    loader = Loader(tiercache.dataset("s3://data/first-release/tars/"), 2)
    loader.load_state_dict(state)
    assert keys_of(loader) == ["s0001-00000"]
