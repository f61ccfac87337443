"""`tiercache evict` erases, and `tiercache ls` says what is there, with no request to the store."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiercache
from tests.datasets.helpers import everything
from tests.formats.shards import put_compressed
from tests.helpers import KIB, gets, open_files, segments, stored_bytes, until, wait_until_on_disk
from tests.loader.pixels.helpers import hit_rate, put_images
from tests.samples import payload, put_shards
from tiercache_adapters.numpy import Loader


def put_folders(store, prefix, count=12, size=20 * KIB):
    urls = [f"{prefix}{folder}/{n:02d}.dat" for folder in ("train", "train_v2", "val") for n in range(count)]
    store.put_many(objects := {url: payload(url, size) for url in urls})
    return objects


def all_bytes(node):
    """Everything in the node's files, and in its daemon's memory files."""
    memory = [path.read_bytes() for name, path in open_files(node.status()["pid"]) if name.startswith("/memfd:")]
    return stored_bytes(node) + b"".join(memory)


def evict(cli, store, *urls):
    store.clear_log()
    result = cli("evict", *urls)
    assert (result.code, store.log()) == (0, []), result.err


def listed(cli, *urls):
    return json.loads(cli("ls", *urls, "--json").out)


@pytest.mark.parametrize("disk_limit", ["16MiB", "0"])
def test_only_what_a_url_means_is_erased_from_mixed_segments(make_node, store, prefix, cli, tmp_path, disk_limit):
    node, objects = make_node(ram_limit="4MiB", disk_limit=disk_limit), put_folders(store, prefix)
    data = tiercache.dataset(prefix, format="files", split="all")
    assert list(Loader(data, 4, shuffle=True))
    tiercache.dataset([f"{prefix}val/{n:02d}.dat" for n in (7, 8)], format="files").save(
        local := tmp_path / "some.tiercache"
    )
    tiercache.dataset([f"{prefix}val/09.dat"], format="files").save(stored := f"{prefix[:-1]}-index/m.tiercache")
    for url, starts in [
        (prefix + "val/00.dat", ["val/00"]),
        (prefix + "train", ["train/"]),
        (prefix + "*/*1.dat", ["train_v2/01", "train_v2/11", "val/01", "val/11"]),
        (prefix + "val/{02..03}.dat", ["val/02", "val/03"]),
        (local, ["val/07", "val/08"]),
        (stored, ["val/09"]),
    ]:
        gone = [objects.pop(name) for name in list(objects) if name.removeprefix(prefix).startswith(tuple(starts))]
        before = all_bytes(node)
        assert all(value[-64:] in before for value in gone)
        evict(cli, store, url)
        after = all_bytes(node)
        assert not [value for value in gone if value[:64] in after or value[-64:] in after]
        assert listed(cli, prefix)["cached_bytes"] == 20 * KIB * len(objects)
        if disk_limit != "0" and url == local:
            node.kill()
            node.connect()
    assert [node.connect().read(url) for url in objects] == list(objects.values())
    assert gets(store) == []


def test_deleted_and_overwritten_versions_go_after_a_restart_while_the_store_is_down(make_node, store, prefix, cli):
    node = make_node(ram_limit="1MiB", disk_limit="16MiB", metadata_ttl=0)
    cache, versions = node.connect(), [payload((prefix, n), 300 * KIB) for n in range(4)]
    for key, value in zip(("d/secret-a", "d/secret-a", "d/secret-b", "other"), versions, strict=True):
        store.put(prefix + key, value)
        assert cache.read(prefix + key) == value
    cache.list(prefix + "d/")
    store.delete(prefix + "d/secret-b")
    node.stop()
    store.configure(down=True)
    assert listed(cli, prefix + "d/")["cached_bytes"] == 900 * KIB
    evict(cli, store, prefix + "d/")
    left = all_bytes(node)
    assert [value[:64] in left for value in versions] == [False, False, False, True]
    assert b"secret" not in left
    assert node.disk_bytes() < 700 * KIB


def test_what_a_full_cache_dropped_from_ram_earlier_is_wiped_too(make_node, store, prefix, cli):
    node, objects = make_node(ram_limit="256KiB", disk_limit="0"), put_folders(store, prefix, size=11_000)
    assert node.connect().read_many((url, 0, None) for url in objects) == list(objects.values())
    assert everything(tiercache.dataset(prefix + "val/"))
    evict(cli, store, prefix + "train", prefix + "train_v2")
    left = all_bytes(node)
    pieces = (value[at : at + 32] for url, value in objects.items() if "train" in url for at in range(0, 11_000, 2000))
    assert not [piece for piece in pieces if piece in left]


def test_blocks_pixels_indexes_and_listings_go_with_their_objects(make_node, store, prefix, cli):
    node = make_node(ram_limit="8MiB", disk_limit="64MiB")
    samples, _ = put_compressed(store, prefix + "gone/packed/", 2, 10)
    keys = put_shards(store, prefix + "kept/", [3, 3])
    put_images(store, prefix + "gone/images/", 8)
    assert everything(tiercache.dataset(prefix + "gone/packed/")) == samples
    assert len(everything(tiercache.dataset(prefix + "kept/"))) == 6
    hit_rate(tiercache.dataset(prefix + "gone/images/"))
    assert listed(cli, prefix + "gone/")["derived_bytes"] > 20_000 + 8 * 48 * 40
    node.stop()
    evict(cli, store, prefix + "gone")
    left = all_bytes(node)
    assert [text in left for text in (samples[0]["bin"][:64], b"s000-0000", b"c0/0000.jpg")] == [False] * 3
    assert [(row["url"], row["derived_bytes"]) for row in listed(cli)["datasets"]] == [(prefix + "kept/", 0)]
    assert (tiercache.dataset(prefix + "kept/").keys, gets(store)) == (keys, [])


def test_a_local_copy_in_use_is_named_and_an_abandoned_one_is_erased(make_node, store, prefix, cli):
    node, value = make_node(ram_limit="1MiB"), payload(prefix, 10_000)
    store.put(prefix + "a", value)
    program = f"import tiercache\nwith tiercache.connect().local('{prefix}a'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        result = cli("evict", prefix)
        assert (result.code, f"local copy of {prefix}a" in result.err) == (1, True)
        evict(cli, store, prefix + "b")
        node.kill()
        os.kill(process.pid, signal.SIGKILL)
    evict(cli, store, prefix)
    assert value[:64] not in all_bytes(node)


def test_a_running_job_gets_right_bytes_while_parts_of_its_segments_are_erased(make_node, store, prefix, cli):
    make_node(ram_limit="16MiB", disk_limit="16MiB")
    objects = put_folders(store, prefix)
    urls = sorted(objects)
    with Loader(tiercache.dataset(prefix, format="files", split="all"), 2, shuffle=True) as loader:
        for _ in range(3):
            for step, batch in enumerate(loader):
                assert batch["data"] == [objects[urls[index]] for index in batch["__index__"]]
                if step == 1:
                    assert cli("evict", prefix + "train").code == 0


def test_a_fetch_that_hangs_holds_nothing_up_and_its_reader_still_gets_the_bytes(make_node, store, prefix, cli):
    node, objects = make_node(ram_limit="4MiB", metadata_ttl=600), put_folders(store, prefix, 1)
    cache, (first, second, _) = node.connect(), objects
    cache.list(prefix)
    cache.read(first)
    store.configure(down=True)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(cache.read, second)
        until(lambda: len(gets(store)) > 1)
        result = cli("evict", first)
        store.configure(down=False)
        assert (result.code, reading.result()) == (0, objects[second])
    assert objects[first][:64] not in all_bytes(node)


def test_it_fails_where_a_segment_cannot_be_erased(make_node, store, prefix, cli):
    node = make_node(ram_limit="1MiB")
    store.put(prefix + "a", b"data")
    node.connect().read(prefix + "a")
    wait_until_on_disk(node, 4)
    (segment,) = segments(node)
    segment.unlink()
    segment.mkdir()  # which not even root can unlink
    result = cli("evict", prefix)
    assert (result.code, "cannot erase" in result.err) == (1, True)


def test_ls_gives_shares_pins_and_last_use_also_after_a_restart(make_node, store, prefix, cli):
    node, _ = make_node(ram_limit="4MiB"), put_folders(store, prefix, 10, KIB)
    assert "Nothing is cached" in cli("ls").out
    assert (
        cli("warm", prefix + "train/", "--pin", "1h").code == cli("warm", prefix + "val/", "--bytes", "3KiB").code == 0
    )
    node.connect().read(prefix + "train_v2/00.dat")
    for _ in range(2):
        store.clear_log()
        rows = {row["url"].removeprefix(prefix): row for row in listed(cli)["datasets"]}
        assert {url: (row["objects"], row["cached_bytes"], row["size_bytes"]) for url, row in rows.items()} == {
            "train/": (10, 10 * KIB, 10 * KIB),
            "train_v2/": (1, KIB, None),
            "val/": (3, 3 * KIB, 10 * KIB),
        }
        assert [bool(row["pinned_until"]) for row in rows.values()] == [True, False, False]
        assert all(row["last_used"] for row in rows.values())
        assert listed(cli, prefix + "*/00.dat")["objects"] == 3
        assert "30% of 10.0 KiB" in cli("ls", prefix + "val").out
        (one,) = listed(cli, prefix + "train/03.dat")["datasets"]
        assert (one["url"], one["share"], bool(one["pinned_until"])) == (prefix + "train/03.dat", 1, True)
        assert store.log() == []
        node.stop()
    evict(cli, store, prefix + "train/00.dat")
    assert listed(cli, prefix + "train/")["datasets"][0]["pinned_until"]


@pytest.mark.parametrize("name", ["{}/{}.jsonl", "{}-0000{}-of-00003.jsonl"])
def test_a_split_is_erased_from_the_saved_listing_with_its_deleted_objects(node, store, prefix, cli, name):
    urls = [prefix + name.format(split, number) for split in ("train", "val") for number in range(3)]
    store.put_many(dict.fromkeys(urls, b'{"text": 1}\n'))
    assert cli("warm", prefix).code == 0
    store.delete(urls[-1])
    assert cli("warm", prefix, "--check").code == 0
    evict(cli, store, prefix, "--split", "val")
    assert [listed(cli, url)["objects"] for url in urls] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("command", ["evict", "ls"])
@pytest.mark.parametrize("typed", ["s3://", "s3:///", "s3:/data/x", "S3://data/x", "bucket/x/"])
def test_a_mistyped_url_is_refused(node, cli, command, typed):
    result = cli(command, typed)
    assert result.code == 2
    assert "s3://bucket/prefix/" in result.err


@pytest.mark.parametrize(("read", "typed"), [("s3a", "s3"), ("s3", "s3a")])
@pytest.mark.parametrize("end", ["", "*.dat"])
def test_a_url_means_its_other_spellings(make_node, store, prefix, cli, read, typed, end):
    node, value = make_node(ram_limit="1MiB"), payload(prefix, 1000)
    store.put(prefix + "secret.dat", value)
    assert everything(tiercache.dataset(prefix.replace("s3", read, 1), "files"))
    assert listed(cli, prefix.replace("s3", typed, 1) + end)["objects"] == 1
    evict(cli, store, prefix.replace("s3", typed, 1) + end)
    left = all_bytes(node)
    assert (value[:64] in left, b"secret.dat" in left) == (False, False)


def test_ls_takes_a_rewritten_dataset_for_what_it_is_now(make_node, store, prefix, cli):
    make_node(ram_limit="4MiB")
    store.put_many({f"{prefix}{number}": bytes(KIB) for number in range(4)})
    assert cli("warm", prefix).code == 0
    store.put_many({f"{prefix}{number}": payload(number, KIB) for number in range(5)})
    assert cli("warm", prefix, "--check").code == 1
    (row,) = listed(cli, prefix)["datasets"]
    assert (row["share"], row["size_bytes"]) == (0, 5 * KIB)
    assert "the limit is 3650d" in cli("warm", prefix, "--pin", "9999999d").err
