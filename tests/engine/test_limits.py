"""Hard limits, and what is kept within them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiercache
from benchmarks import chaos
from benchmarks.node import Node
from tests.helpers import KIB, MIB, gets, in_processes, segments, wait_until_on_disk, whole
from tests.samples import payload, put_files
from tiercache._base.ranges import Ranges
from tiercache._protocol import messages, replies


@pytest.fixture(scope="module")
def _small(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("small"), ram_limit="1MiB", disk_limit="2MiB") as node:
        yield node


@pytest.fixture
def small(_small, store):
    """Whatever the test does, the node stays within its limits."""
    with chaos.watching(_small) as peaks:
        yield _small
    assert peaks["peak_disk_bytes"] <= 2 * MIB
    assert peaks["peak_ram_bytes"] <= MIB + chaos.INTERPRETER_BYTES


def test_an_object_ten_times_the_cache(small, store, prefix):
    data, cache = payload(prefix, 30 * MIB), small.connect()
    store.put(prefix + "a", data)
    assert cache.read(prefix + "a") == data


def test_eight_clients_each_with_a_batch_larger_than_ram(small, store, prefix):
    files = [put_files(store, f"{prefix}{number}/", 20, 100 * KIB) for number in range(8)]
    batches = [(small.connect(), whole(f"{prefix}{number}/", files[number])) for number in range(8)]
    assert in_processes(tiercache.Cache.read_many, batches) == [list(some.values()) for some in files]


@pytest.mark.slow
def test_128_clients_finish_while_others_hold_all_of_the_ram(small, store, prefix):
    files, cache = put_files(store, prefix, 128, 64 * KIB), small.connect()
    urls = [prefix + key for key in files]
    with contextlib.ExitStack() as stack:
        for url in urls[:16]:  # each is lent its bytes, and then says nothing, like a stopped process
            channel = stack.enter_context(contextlib.closing(cache.client.connector.open()))
            target = messages.Target(messages.pack_ranges(Ranges.of([0], [0], [-1])), urls=[url])
            channel.call(messages.Read(target), replies.Pieces)
        with ThreadPoolExecutor(128) as pool:
            assert list(pool.map(cache.read, urls)) == list(files.values())


def test_a_stalled_consumer_starves_nobody_and_fetches_little(small, store, prefix):
    store.put(prefix + "long", bytes(20 * MIB))
    files, cache = put_files(store, prefix, 20, 100 * KIB), small.connect()
    with cache.open(prefix + "long") as stalled:
        for _ in range(8):
            stalled.read(100 * KIB)
        assert cache.read_many(whole(prefix, files)) == list(files.values())
        assert sum(request.length for request in gets(store) if request.url.endswith("long")) < 5 * MIB


def test_local_copies_count_against_the_limit(small, store, prefix):
    files, cache = put_files(store, prefix, 8, 400 * KIB), small.connect()
    with contextlib.ExitStack() as stack:
        paths = [stack.enter_context(cache.local(prefix + key)) for key in files]
        assert [stack.enter_context(open(path, "rb")).read() for path in paths] == list(files.values())
        assert {path.startswith(str(small.dir)) for path in paths} == {True, False}


def test_the_smallest_limits(make_node, store, prefix):
    node = make_node(ram_limit="64KiB", disk_limit="200000B")
    files = put_files(store, prefix + "tiny/", 600, 50)
    large = put_files(store, prefix + "large/", 10, 200_000)
    with chaos.watching(node) as peaks:
        cache = node.connect()
        cache.list(prefix)
        assert cache.read_many(whole(prefix + "tiny/", files)) == list(files.values())
        assert cache.read_many(whole(prefix + "large/", large)) == list(large.values())
        node.stop()
    assert 0 < max(peaks["peak_disk_bytes"], node.disk_bytes()) <= 200_000


def test_a_limit_lowered_across_a_restart_leaves_unrelated_files(make_node, store, prefix):
    node, files = make_node(), put_files(store, prefix, 100, 100 * KIB)
    node.connect().read_many(whole(prefix, files))
    node.stop()
    folders = [node.dir, *(path for path in node.dir.rglob("*") if path.is_dir())]
    user_dataset = [folder / name for folder in folders for name in ("notes.txt", "my.segment", "my.blob")]
    for path in user_dataset:
        path.touch()
    with open(next(node.dir.rglob("index.lmdb")), "ab") as index:  # as free pages would
        index.write(bytes(8 * MIB))

    lowered = make_node(dir=node.dir, disk_limit="6MiB")
    cache = lowered.connect()
    assert node.disk_bytes() <= 6 * MIB
    store.clear_log()
    assert cache.read_many(whole(prefix, files)) == list(files.values())
    assert store.totals()["get"] < 100
    lowered.stop()

    make_node(dir=node.dir, disk_limit="0").connect()
    assert set(segments(node)) <= set(user_dataset)
    assert node.disk_bytes() < 100 * KIB
    assert all(path.exists() for path in user_dataset)


@pytest.mark.slow
def test_half_a_cache_keeps_its_share_and_gives_way_to_a_new_dataset(make_node, store, prefix):
    torch_adapter = pytest.importorskip("tiercache_adapters.torch")
    node = make_node(ram_limit="2MiB", disk_limit="8MiB")
    put_files(store, prefix + "old/", 400, 40 * KIB)
    put_files(store, prefix + "new/", 120, 40 * KIB)

    def shares_fetched(name, epochs):
        data, shares = node.dataset(prefix + name, format="files"), []
        with torch_adapter.Loader(data, batch_size=8, shuffle=True) as loader:
            for _ in range(epochs):
                store.clear_log()
                assert sum(len(batch["data"]) for batch in loader) == len(data)
                wait_until_on_disk(node, 0)
                shares.append(len({request.url for request in gets(store)}) / len(data))
        return shares

    assert max(shares_fetched("old/", 3)[1:]) <= 0.6
    assert shares_fetched("new/", 3)[2] == 0


def test_chaos_payloads_show_every_kind_of_wrong_byte():
    number = chaos._SIZES.index(100_000)
    right = chaos.content(number, 5, 13, 100)
    assert chaos.is_right(number, 13, 100, right)
    mixed = right[:50] + chaos.content(number, 6, 63, 50)
    for wrong in (mixed, right[:-1], chaos.content(number, 5, 21, 100), chaos.content(number + 1, 5, 13, 100)):
        assert not chaos.is_right(number, 13, 100, wrong)


@pytest.mark.slow
def test_a_short_chaos_run():
    seen = chaos.run(reads=3000, seed=1, readers=2, kills=2)
    assert seen["passed"], seen
    assert (seen["daemon_kills"], seen["reader_kills"], seen["overwrites"]) == (2, 1, 30)
    assert seen["peak_disk_bytes"] > 0
