"""Small objects that inflate to far too much."""

import bz2
import gzip
import io
import lzma
import struct
import subprocess
import sys
import zipfile

import pyarrow as pa
import pytest
import zstandard

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats.chunk_helpers import edited, files_of
from tests.formats.records import zip_of
from tests.samples import tar_of
from tiercache._formats.chunks import repacking
from tiercache._formats.reading import compression

pytestmark = pytest.mark.usefixtures("node")

CAPPED = """
import resource, sys
import tiercache
tiercache.connect()
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
for url in sys.argv[1:]:
    try:
        tiercache.dataset(url)[0]
    except tiercache.TiercacheError as error:
        print(error)
"""


def zstd_of_zeros(size, is_declared):
    """One frame, whose blocks each repeat a byte 128 Ki times."""
    header = b"\x28\xb5\x2f\xfd" + (b"\xc0\x38" + struct.pack("<Q", size) if is_declared else b"\0\x38")
    block = (1 << 20 | 2).to_bytes(4, "little")
    return header + block * (size >> 17) + b"\1\0\0"


@pytest.mark.slow
def test_10_gib_are_refused_within_3_gb(store, prefix):
    hidden, declared = zstd_of_zeros(10 << 30, False), zstd_of_zeros(10 << 30, True)
    chunks = files_of("litdata-chunk") | {"chunk-0-0.zstd.bin": hidden}

    def overstate(index):
        index["shards"][0]["raw_data"]["bytes"] = 4_000_000_000

    archive = bytearray(zip_of([("member", b"a" * 99)], zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", archive, archive.index(b"PK\1\2") + 24, 4_000_000_000)
    objects = {"tar/a.tar.zst": hidden, "jsonl/a.jsonl.zst": declared, "tfrecord/a.tfrecord.zst": declared}
    objects |= {"zip/a.zip": bytes(archive)} | {f"litdata/{name}": data for name, data in chunks.items()}
    objects |= {f"mds/{name}": data for name, data in edited(files_of("mds-br"), overstate).items()}
    put(store, prefix, objects)
    urls = list(dict.fromkeys(prefix + key.partition("/")[0] + "/" for key in objects))
    result = subprocess.run([sys.executable, "-c", CAPPED, *urls], capture_output=True, text=True, check=True)
    for url, message in zip(urls, result.stdout.splitlines(), strict=True):
        assert url in message
        assert "inflates to more than 1.0 GiB, the limit" in message
        assert "on_error" not in message


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_large_output_is_counted_before_it_is_kept(monkeypatch, compress):
    for name, value in {"_KEPT_BYTES": 1000, "_OUTPUT_BYTES": 1000, "_ALWAYS_ALLOWED_BYTES": 900_000}.items():
        monkeypatch.setattr(compression, name, value)
    part = b"ab" * 150_000
    assert compression.inflate(compress(part) * 3) == part * 3
    with pytest.raises(compression.LimitError):
        compression.inflate(compress(part * 4))


def test_arrow_rows_of_litdata_state_their_size(monkeypatch):
    table, file = pa.table({"a": [bytes(100_000)]}), io.BytesIO()
    with pa.ipc.new_file(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    chunk = file.getvalue() + struct.pack("<I", file.tell()) + repacking.ARROW_MAGIC
    assert repacking.plain(chunk, False).endswith(bytes(100_000))
    monkeypatch.setattr(compression, "MAX_INFLATED_BYTES", 99_999)
    with pytest.raises(compression.LimitError):
        repacking.plain(chunk, False)


def test_a_lack_of_memory_is_named_and_is_no_damage(store, prefix, monkeypatch):
    def fail(*_):
        raise MemoryError

    store.put(prefix + "a.tgz", gzip.compress(tar_of([("a.txt", b"a")])))
    with monkeypatch.context() as patch:
        patch.setattr(compression, "_parts", fail)
        with pytest.raises(tiercache.ConfigError, match=r"ran out of memory while it inflated .*a\.tgz"):
            tiercache.dataset(prefix, on_error="skip")
    assert everything(tiercache.dataset(prefix, on_error="skip")) == [{"__key__": "a", "txt": b"a"}]
