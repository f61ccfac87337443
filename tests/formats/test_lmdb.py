import contextlib
import random

import lmdb
import pytest

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats import tables
from tests.samples import payload
from tiercache._base.objects import ObjectInfo
from tiercache._formats.common.tabular import DamageError
from tiercache._formats.lmdb import pages
from tiercache.errors import DatasetError

pytestmark = pytest.mark.usefixtures("node")


def _write(path, sizes, **options):
    """In several transactions, out of key order, with deletions. Returns the samples as the library reads them."""
    pairs = [(f"{'é' * (n % 3)}{n}{'.' * (n % 90)}".encode(), payload(n, size)) for n, size in enumerate(sizes)]
    random.Random(0).shuffle(pairs)
    with lmdb.open(str(path), map_size=1 << 28, sync=False, **options) as environment:
        for part in (pairs[::2], pairs[1::2]):
            with environment.begin(write=True) as transaction:
                for key, value in part:
                    transaction.put(key, value)
        with environment.begin(write=True) as transaction:
            transaction.delete(pairs[0][0])
            transaction.put(b"\xff\x00", b"binary key")
        with environment.begin() as transaction:
            found = list(transaction.cursor())
    return [{"__key__": key.decode(errors="surrogateescape"), "data": value} for key, value in found]


@pytest.mark.parametrize("version", [0, 1])
def test_it_equals_the_library(store, prefix, tmp_path, version):
    pytest.importorskip("lmdb", minversion="3")  # which can write both versions
    expected = _write(tmp_path / "train", [0, 1, 300, 2000, 2100, 9000] * 400, lib_version=version)
    store.mount(prefix, tmp_path / "train")
    data = tiercache.dataset(prefix)
    assert everything(data) == expected
    assert data.keys == [sample["__key__"] for sample in expected]


def test_single_files_and_several_environments(store, prefix, tmp_path):
    first = _write(tmp_path / "a.lmdb", [10] * 9, subdir=False)
    second = _write(tmp_path / "b", [5000] * 7)
    lmdb.open(str(tmp_path / "empty")).close()
    store.mount(prefix, tmp_path)
    assert everything(tiercache.dataset(prefix + "a.lmdb")) == first
    data = tiercache.dataset(prefix, format="lmdb")
    assert everything(data) == first + second
    tables.assert_works_as_a_dataset(data, "data", tmp_path)


def test_an_epoch_fetches_the_file_once_in_runs_and_opening_reads_no_large_value(store, prefix, tmp_path):
    _write(tmp_path / "a", [20_000] * 300)
    file = (tmp_path / "a" / "data.mdb").read_bytes()
    put(store, prefix, {"a/data.mdb": file, "b/data.mdb": file, "c/data.mdb": file})
    data = tiercache.dataset(prefix + "a/")
    assert store.totals()["bytes"] < len(file) / 50
    store.clear_log()
    tables.indices_of(data, 4)
    assert store.totals()["get"] < 40
    tables.assert_fetches_once(store, lambda: tiercache.dataset(prefix + "b/"), len(file))
    tables.assert_warms(store, tiercache.dataset(prefix + "c/"), len(file))


def test_a_damaged_file_is_named_or_skipped(store, prefix, tmp_path):
    _write(tmp_path / "a", [100, 9000] * 50)
    file = (tmp_path / "a" / "data.mdb").read_bytes()
    damaged = [file[: len(file) // 2], b"", file[:4100], file[:8192] + bytes(len(file) - 8192), payload(0, 9000)]
    put(store, prefix, {f"{number}/data.mdb": data for number, data in enumerate([file, *damaged])})
    with pytest.raises(DatasetError, match=r"1/data\.mdb: .*byte \d+"):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip")
    assert (len(data), len(data.skipped)) == (100, len(damaged))


def test_named_databases_are_refused(store, prefix, tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as environment:
        environment.open_db(b"images")
    store.mount(prefix, tmp_path)
    with pytest.raises(DatasetError, match="only an environment's main database"):
        tiercache.dataset(prefix)


def _walk(file):
    walk, answer = pages.entries(1, ObjectInfo("s3://data/data.mdb", len(file), "1")), None
    try:
        while True:
            answer = [bytes(file[offset : offset + length]) for offset, length in walk.send(answer)]
    except StopIteration as end:
        return end.value


def test_no_damage_gives_another_error_fewer_keys_or_a_range_outside_the_file(tmp_path):
    count = len(_write(tmp_path / "a", [50] * 99 + [5000]))
    sound, chance = (tmp_path / "a" / "data.mdb").read_bytes(), random.Random(0)
    assert len(_walk(sound).keys) == count
    for _ in range(600):
        file = bytearray(sound)
        for _ in range(3):
            file[chance.randrange(2, len(file) // 4096) * 4096 + chance.randrange(-200, 40)] = chance.randrange(256)
        with contextlib.suppress(DamageError):
            keys, offsets, lengths = _walk(file)
            assert len(keys) == count
            assert 0 <= offsets.min() <= (offsets + lengths).max() <= len(file)
