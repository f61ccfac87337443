"""The same rows in every format, each written by its own library.

It is also a script, `format_writers.py FORMAT COMPRESSION DIRECTORY ROWS`, so that MDS and LitData can be written
in their libraries' environment. A compression of "plain" means none.
"""

import gzip
import io
import json
import struct
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np

ROW_BYTES = 10_000
FILES = 5
_BLOCK_ROWS = 100


def _texts(count):
    """Hexadecimal digits, which compress to about half."""
    rng = np.random.default_rng(5)
    return [rng.bytes(ROW_BYTES // 2).hex().encode() for _ in range(count)]


def _write_whole(path, data, compression):
    if compression == "zst":
        import zstandard

        data = zstandard.compress(data, 1)
    elif compression == "gz":
        data = gzip.compress(data, 1, mtime=0)
    Path(path if compression is None else f"{path}.{compression}").write_bytes(data)


def _files(stem, texts, compression):
    for number, text in enumerate(texts):
        Path(f"{stem}-{number:05}.dat").write_bytes(text)


def _webdataset(stem, texts, compression):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for number, text in enumerate(texts):
            info = tarfile.TarInfo(f"{stem.name}-{number:05}.txt")
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text))
    _write_whole(f"{stem}.tar", file.getvalue(), compression)


def _tokens(stem, texts, compression):
    np.save(f"{stem}.npy", np.frombuffer(b"".join(texts), np.uint16))


def _tfrecord(stem, texts, compression):
    """By hand, since TensorFlow is too heavy to ask for."""
    import google_crc32c

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = (checked(struct.pack("<Q", len(text))) + checked(text) for text in texts)
    _write_whole(f"{stem}.tfrecord", b"".join(records), compression)


def _jsonl(stem, texts, compression):
    lines = (json.dumps({"text": text.decode(), "label": number}) + "\n" for number, text in enumerate(texts))
    _write_whole(f"{stem}.jsonl", "".join(lines).encode(), compression)


def _text(stem, texts, compression):
    _write_whole(f"{stem}.txt", b"\n".join(texts), compression)


def _zip(stem, texts, compression):
    method = zipfile.ZIP_DEFLATED if compression else zipfile.ZIP_STORED
    with zipfile.ZipFile(f"{stem}.zip", "w", method, compresslevel=1) as archive:
        for number, text in enumerate(texts):
            archive.writestr(f"{stem.name}-{number:05}.dat", text)


def _table(texts):
    import pyarrow

    return pyarrow.table({"text": texts, "label": range(len(texts))})


def _parquet(stem, texts, compression):
    from pyarrow import parquet

    parquet.write_table(_table(texts), f"{stem}.parquet", _BLOCK_ROWS, compression=compression)


def _arrow(stem, texts, compression):
    from pyarrow import ipc

    table = _table(texts)
    with ipc.new_file(f"{stem}.arrow", table.schema, options=ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, _BLOCK_ROWS)


def _hdf5(stem, texts, compression):
    import h5py

    rows = np.frombuffer(b"".join(texts), np.uint8).reshape(-1, ROW_BYTES)
    chunked = {"compression": compression, "compression_opts": 1, "chunks": (min(_BLOCK_ROWS, len(rows)), ROW_BYTES)}
    with h5py.File(f"{stem}.h5", "w") as file:
        file.create_dataset("text", data=rows, **(chunked if compression else {}))
        file.create_dataset("label", data=np.arange(len(rows)))


def _lmdb(directory, texts, compression):
    import lmdb

    with lmdb.open(str(directory), map_size=1 << 30, lock=False) as environment, environment.begin(write=True) as txn:
        for number, text in enumerate(texts):
            txn.put(b"%d" % number, text)


def _mds(directory, texts, compression):
    from streaming import MDSWriter

    columns, size = {"text": "bytes", "label": "int"}, len(texts) * ROW_BYTES // FILES
    with MDSWriter(out=str(directory), columns=columns, compression=compression, size_limit=size) as writer:
        for number, text in enumerate(texts):
            writer.write({"text": text, "label": number})


def _litdata(directory, texts, compression):
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(directory), chunk_bytes=len(texts) * ROW_BYTES // FILES, compression=compression)
    for number, text in enumerate(texts):
        writer.add_item(number, {"text": text, "label": number})
    writer.done()
    writer.merge()


_BY_FILE = (_files, _webdataset, _tokens, _tfrecord, _jsonl, _text, _zip, _parquet, _arrow, _hdf5)
_BY_FOLDER = (_lmdb, _mds, _litdata)
_WRITERS = {writer.__name__[1:]: writer for writer in (*_BY_FILE, *_BY_FOLDER)}


def write(format, compression, directory, rows):
    writer, directory, texts = _WRITERS[format], Path(directory), _texts(int(rows))
    compression = None if compression == "plain" else compression
    if writer in _BY_FOLDER:
        writer(directory, texts, compression)
    else:
        for number in range(FILES):
            writer(directory / f"data{number}", texts[number::FILES], compression)


if __name__ == "__main__":
    write(*sys.argv[1:])
