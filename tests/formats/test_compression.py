"""Whole-buffer inflation, against each codec's own library."""

import bz2
import gzip
import lzma

import pytest
import zstandard

from tests.samples import payload
from tiercache._formats.reading import compression

CODECS = {
    "gzip": gzip.compress,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}
DATA = payload("data", 300_000)


@pytest.mark.parametrize("codec", CODECS)
def test_it_inflates_every_stream_of_a_file(codec):
    one, empty = CODECS[codec](DATA), CODECS[codec](b"")
    assert compression.by_magic(one[:10]) == compression.by_magic(empty) == codec
    assert compression.inflate(one + empty + one + bytes(8)) == DATA + DATA
    assert compression.inflate(one, codec, limit_bytes=len(DATA)) == DATA
    assert DATA.startswith(compression.inflate_start(one[:200_000], 1000)[0])


@pytest.mark.parametrize("codec", CODECS)
def test_a_bad_stream_is_an_error(codec):
    good = CODECS[codec](DATA)
    for bad, words in [
        (good[:-1], f"cut short at byte {len(good) - 1}"),
        (b"", "cut short at byte 0"),
        (good[:5000] + bytes(50) + good[5050:], "damaged"),
        (good + b"and then something else", "damaged"),
    ]:
        with pytest.raises(compression.CompressionError, match=words):
            compression.inflate(bad, codec)
    with pytest.raises(compression.CompressionError, match="inflates to more than"):
        compression.inflate(good, limit_bytes=len(DATA) - 1)


def test_names_and_plain_data():
    assert compression.inflate(b"BZh is how this text starts") == b"BZh is how this text starts"
    names = ["a.jsonl.zst", "a.TGZ", "a.tar", "gz"]
    assert list(map(compression.by_extension, names)) == ["zstd", "gzip", None, None]
    assert list(map(compression.without_extension, names)) == ["a.jsonl", "a.tar", "a.tar", "gz"]
