import gzip
import subprocess
import sys
import zlib

import pytest

import tiercache
from tests.datasets.helpers import everything, gets, put
from tests.formats.records import flipped, idx_of, tfrecord_of
from tests.samples import corpus, payload

pytestmark = pytest.mark.usefixtures("node")

PAYLOADS = [payload(number, size) for number, size in enumerate([100, 0, 1, 3000, 50])]
WHOLE = tfrecord_of(PAYLOADS)


def payloads(url, **options):
    return [sample["data"] for sample in everything(tiercache.dataset(url, "tfrecord", **options))]


def test_the_checksum_is_the_documented_one():
    assert tfrecord_of([b"123456789"])[-4:] == (0xC78AB0E5).to_bytes(4, "little")


def test_shards_with_and_without_extensions(store, prefix):
    notes = {"features.json": b"{}", "labels.txt": b"cat", "_SUCCESS": b""}
    put(store, prefix, notes | {"train-00000-of-00003": WHOLE, "train-00001-of-00003": b""})
    put(store, prefix, {"train-00002-of-00003": tfrecord_of([b"last"]), "other/shard0": WHOLE, "other/a.md": b"#"})
    data = tiercache.dataset(prefix + "train-*")
    assert everything(data) == [{"data": data} for data in [*PAYLOADS, b"last"]]
    assert data.keys[-2:] == ["train-00000-of-00003:4", "train-00002-of-00003:0"]
    assert payloads(prefix + "other/") == PAYLOADS


def test_the_corpus():
    for path in corpus("tfrecord").glob("*.tfrecord"):
        assert tfrecord_of(payloads(path)) == path.read_bytes()


def test_records_longer_than_a_piece_of_the_scan(store, prefix):
    long = [b"a", bytes(17 << 20), b"b", bytes(9 << 20)]
    store.put(prefix + "a.tfrecord", tfrecord_of(long))
    assert payloads(prefix) == payloads(prefix, on_error="skip") == long
    assert sum(request.length for request in gets(store)) == len(tfrecord_of(long))


def test_compression_is_told_from_the_content(store, prefix):
    looks_like_gzip, looks_like_zlib = [bytes(0x088B1F)], [bytes(0x9C78)]
    objects = {"a.tfrecord.gz": gzip.compress(WHOLE), "b.tfrecord": gzip.compress(WHOLE)}
    objects |= {"c.tfrecord": zlib.compress(WHOLE), "d.tfrecord": tfrecord_of(looks_like_gzip)}
    put(store, prefix, objects | {"e.tfrecord": tfrecord_of(looks_like_zlib)})
    assert payloads(prefix) == PAYLOADS * 3 + looks_like_gzip + looks_like_zlib


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-1], f"cut short at byte {len(WHOLE) - 1}, in the record at byte {len(WHOLE) - 66}"),
        (WHOLE[:120], "cut short at byte 120, in the record at byte 116"),
        (flipped(WHOLE, 117), "record at byte 116 fails its checksum"),
        (WHOLE + bytes(32), f"record at byte {len(WHOLE)} fails"),
        (b"some other kind of file", "may not be a TFRecord"),
        (gzip.compress(WHOLE)[:-30], "cut short"),
        (gzip.compress(WHOLE[:120]), "once inflated: it is cut short at byte 120"),
    ],
    ids=range(7),
)
def test_a_damaged_shard_is_named_or_left_out(store, prefix, content, message):
    put(store, prefix, {"a.tfrecord": content, "b.tfrecord": WHOLE})
    with pytest.raises(tiercache.DatasetError, match=rf"a\.tfrecord.*{message}"):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip")
    assert ([sample["data"] for sample in everything(data)], len(data.skipped)) == (PAYLOADS, 1)


def test_a_damaged_payload_raises_when_read_or_is_left_out(store, prefix):
    put(store, prefix, {"a.tfrecord": flipped(WHOLE, 200), "a.idx": idx_of(PAYLOADS)})
    data = tiercache.dataset(prefix)
    assert data[0] == {"data": PAYLOADS[0]}
    with pytest.raises(tiercache.DatasetError, match=r"a\.tfrecord, the record at byte 149 fails its checksum"):
        data[3]
    assert payloads(prefix, on_error="skip") == PAYLOADS[:3] + PAYLOADS[4:]


@pytest.mark.parametrize(
    ("shard", "idx"), [("a.tfrecord", "a.idx"), ("a.tfrecord", "a.tfrecord.idx"), ("a-0-of-1", "a-0-of-1.idx")]
)
def test_an_idx_file_replaces_the_scan(store, prefix, shard, idx):
    put(store, prefix, {shard: WHOLE, idx: b"\xef\xbb\xbf" + idx_of(PAYLOADS).replace(b"\n", b"\r\n\r\n")})
    opened = [tiercache.dataset(url) for url in (prefix, prefix + shard)]
    assert gets(store, shard) == []
    assert [[sample["data"] for sample in everything(data)] for data in opened] == [PAYLOADS] * 2


@pytest.mark.parametrize("idx", [b"", b"v1.2 5\n", b"\xff\x00", b"0 116 7\n", b"0 -5\n", idx_of(PAYLOADS[:2])])
def test_an_idx_file_that_does_not_cover_its_shard_loses_nothing(store, prefix, idx, caplog):
    put(store, prefix, {"a.tfrecord": WHOLE, "a.idx": idx})
    assert payloads(prefix) == PAYLOADS
    assert "a.idx" in caplog.text


def test_an_idx_file_is_checked_against_the_records(store, prefix):
    put(store, prefix, {"stale/a.tfrecord": WHOLE, "stale/a.idx": idx_of(PAYLOADS[::-1])})
    with pytest.raises(tiercache.DatasetError, match=r"a\.tfrecord, the record at byte 0 .*\.idx"):
        tiercache.dataset(prefix + "stale/")[0]
    put(store, prefix, {"cut/a.tfrecord": WHOLE[:116], "cut/a.idx": idx_of(PAYLOADS), "cut/b.tfrecord": WHOLE})
    with pytest.raises(tiercache.DatasetError, match=rf"ends at byte 116, but .*a\.idx promises {len(WHOLE)}"):
        tiercache.dataset(prefix + "cut/")
    assert payloads(prefix + "cut/", on_error="skip") == PAYLOADS


def test_the_extra_is_named_and_no_format_is_imported_unused():
    program = """
import sys, tiercache, tiercache._cli.main, tiercache._cli.warm, tiercache._cli.estimate
assert not {"google_crc32c", "pyarrow", "h5py"} & sys.modules.keys()
sys.modules["google_crc32c"] = None
tiercache.dataset("s3://data/unread/", "tfrecord")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "pip install 'tiercache[tfrecord]'" in result.stderr
