"""Who gives way to whom in a full cache, and what listings hold."""

import os
from pathlib import Path

from tests.samples import payload, put_files
from tiercache._base.units import MIB
from tiercache._base.urls import dataset_name


def test_warming_displaces_a_neighbour_in_the_folder_and_an_old_version(make_node, store, prefix, cli):
    node = make_node(ram_limit="2MiB", disk_limit="10MiB", metadata_ttl=0)
    for version, name in enumerate(("a.bin", "b.bin", "b.bin")):
        store.put(prefix + name, payload(version, 8 * MIB))
        result = cli("warm", prefix + name)
        assert result.code == 0, result.err
    store.clear_log()
    assert node.connect().read(prefix + "b.bin") == payload(2, 8 * MIB)
    assert store.totals()["get"] == 0


def test_splits_in_one_folder_are_two_datasets_and_ranges_of_shards_are_one():
    train = dataset_name("s3://b/d/train-000.tar", "s3://b/d/train-099.tar")
    assert train == dataset_name("s3://b/d/train-100.tar", "s3://b/d/train-104.tar")
    assert train != dataset_name("s3://b/d/val-000.tar", "s3://b/d/val-009.tar")


def test_with_no_time_to_live_a_read_does_not_list_many_pages_again(node, store, prefix):
    files, cache = put_files(store, prefix, 1100, 10), node.connect(metadata_ttl=0)
    cache.list(prefix)
    store.clear_log()
    assert cache.read(prefix + "00001.dat") == files["00001.dat"]
    assert (store.totals()["list"], store.totals()["head"]) == (0, 1)


def test_a_local_copy_that_is_still_being_written_keeps_its_room_across_a_restart(make_node, store, prefix):
    node, files = make_node(ram_limit="4MiB", disk_limit="12MiB"), put_files(store, prefix, 12, 2 * MIB)
    cache = node.connect()
    with cache.local(prefix + "00000.dat") as path:
        os.chmod(path, 0o600)
        os.truncate(path, 0)
        node.kill()
        assert [cache.read(prefix + key) for key in files] == list(files.values())
        node.stop()
        Path(path).write_bytes(files["00000.dat"])
        assert node.disk_bytes() <= 12 * MIB
