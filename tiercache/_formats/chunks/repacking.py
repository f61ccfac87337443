"""LitData's packed chunks, as plain shards. No I/O. Damage raises `ShardError` or `CompressionError`."""

import itertools
import struct
from typing import Any

import msgspec
import numpy as np

from tiercache._base.extras import require
from tiercache._base.ranges import ints
from tiercache._formats.arrow.messages import IpcMessage
from tiercache._formats.chunks.items import Field, Schema
from tiercache._formats.chunks.tables import MAX_SHARD_BYTES, ShardError, offsets_of, shard_of
from tiercache._formats.reading import compression

ARROW_MAGIC = b"LDARW01\0"
_ARROW_TRAILER = struct.Struct("<I8s")
_ARROW_NUMBERS = {"int64": "int", "double": "float", "bool": "bool"}
_FRAMED_MAGIC = b"LDFZ01\0\0"
_FRAMED_HEADER = struct.Struct("<8sHHIII")
_FRAME = struct.Struct("<IIQII")


def plain(data: bytes, has_item_frames: bool) -> bytes:
    """Return a chunk as a plain shard. A dataset may have several kinds of chunk, so its own bytes tell its kind."""
    if data.startswith(_FRAMED_MAGIC):
        return _from_frames(data)
    if data.endswith(ARROW_MAGIC) and len(data) >= _ARROW_TRAILER.size:
        return _from_arrow(data)
    # The writer leaves tuples of plain values uncompressed, though its index says otherwise.
    first = int.from_bytes(data[4:8], "little")
    return _from_item_frames(data) if has_item_frames and compression.by_magic(data[first : first + 10]) else data


def _inflated(data: bytes, start: int, end: int, limit_bytes: int) -> bytes:
    try:
        return compression.inflate(data[start:end], "zstd", limit_bytes)
    except compression.LimitError:
        raise
    except compression.CompressionError as error:
        raise ShardError(f"has a damaged frame at byte {start}: {error}") from error


def _from_frames(data: bytes) -> bytes:
    _, version, _, items, _, frames = _FRAMED_HEADER.unpack_from(data[:24].ljust(24, b"\0"))
    if version != 1:
        raise ShardError(f"has frames of version {version} at byte 8, not 1")
    start = _FRAMED_HEADER.size + 4 * (items + 1)
    if len(data) < start + frames * _FRAME.size:
        raise ShardError(f"ends at byte {len(data)}, within its table of frames")
    offsets = ints(np.frombuffer(data, "<u4", items + 1, _FRAMED_HEADER.size))
    if len(falls := np.flatnonzero(np.diff(offsets) < 0)):
        raise ShardError(f"has a damaged table: its offsets fall at byte {_FRAMED_HEADER.size + 4 + 4 * falls[0]}")
    compression.check_size(len(data), int(offsets[-1] - offsets[0]))
    parts, done = [], 0
    for at in range(start, start + frames * _FRAME.size, _FRAME.size):
        first, count, offset, length, plain_bytes = _FRAME.unpack_from(data, at)
        if first != done or first + count > items or offsets[first + count] - offsets[first] != plain_bytes:
            raise ShardError(f"has a frame, listed at byte {at}, that does not match its items")
        parts.append(_inflated(data, offset, offset + length, plain_bytes))
        if len(parts[-1]) != plain_bytes:
            raise ShardError(f"has a frame at byte {offset} that inflates to {len(parts[-1])}, not {plain_bytes} bytes")
        done += count
    if done != items:
        raise ShardError(f"has frames, listed from byte {start}, for only {done} of its {items} items")
    return shard_of(np.diff(offsets), parts)


def _from_item_frames(data: bytes) -> bytes:
    parts, size_bytes = [], 0
    for start, end in itertools.pairwise(offsets_of(data, int.from_bytes(data[:4], "little"), len(data)).tolist()):
        parts.append(_inflated(data, start, end, MAX_SHARD_BYTES - size_bytes))
        size_bytes += len(parts[-1])
        compression.check_size(len(data), size_bytes)
    return shard_of(ints(list(map(len, parts))), parts)


def _each(array: Any) -> list[bytes]:
    """The bytes of each row."""
    cells: list[bytes] = np.frombuffer(array.tobytes(), f"V{array[0].nbytes}").tolist()
    return cells


def _cells(column: Any) -> tuple[str, list[bytes]]:
    """An Arrow column's values, and the encoding that they are in."""
    kind = "" if column.null_count else str(column.type).removeprefix("large_")
    if kind in _ARROW_NUMBERS:
        return _ARROW_NUMBERS[kind], _each(column.to_numpy())
    if kind in ("binary", "string"):
        return "bytes" if kind == "binary" else "str", column.cast("large_binary").to_pylist()
    return "msgpack", list(map(msgspec.msgpack.encode, column.to_pylist()))


def _stated_bytes(arrow: Any, stream: Any) -> int:
    """Return what the compressed buffers of an Arrow stream say that they inflate to, which Arrow allocates."""
    schema, total_bytes = None, 0
    for message in arrow.ipc.MessageReader.open_stream(stream):
        header = IpcMessage(0, struct.pack("<I", message.metadata.size) + message.metadata.to_pybytes())
        schema = schema or header
        total_bytes += header.inflated_bytes(message.body, schema)
    return total_bytes


def _from_arrow(data: bytes) -> bytes:
    """Repack a chunk of Arrow rows as items that can be read singly, with a schema, since chunks' columns differ."""
    arrow = require("pyarrow", "litdata")
    end = len(data) - _ARROW_TRAILER.size
    start = end - _ARROW_TRAILER.unpack_from(data, end)[0]
    if not 0 <= start < end:
        raise ShardError(f"gives a wrong length for its Arrow rows at byte {end}")
    try:
        rows = arrow.py_buffer(data)[start:end]
        is_file = data.startswith(b"ARROW1", start)
        compression.check_size(len(data), _stated_bytes(arrow, rows[8:] if is_file else rows))
        if is_file:
            file = arrow.ipc.open_file(rows)
            schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(rows)
            schema = batches.schema
        kept, size_bytes = [], 0
        for batch in batches:
            batch.validate(full=True)
            kept.append(batch)
            if (size_bytes := size_bytes + batch.nbytes) > MAX_SHARD_BYTES:
                raise ShardError("has Arrow rows that unpack to over the limit of 4 GiB")
        table = arrow.Table.from_batches(kept, schema)
        if not table.num_rows or not table.num_columns:
            raise ValueError("there are none")
        encodings, cells = zip(*map(_cells, table.columns), strict=True)
    except MemoryError:  # Arrow's own is also an `ArrowException`
        raise
    except (arrow.ArrowException, OSError, ValueError, TypeError, struct.error) as error:
        raise ShardError(f"has damaged Arrow rows from byte {start}: {error}") from error
    sizes = np.array([list(map(len, column)) for column in cells], "<u4").T
    parts = list(itertools.chain.from_iterable(zip(_each(sizes), *cells, strict=True)))
    description = msgspec.json.encode(Schema.flat(schema.names, list(map(Field, encodings))))
    return shard_of(sizes.sum(axis=1, dtype=np.int64) + 4 * len(cells), parts, description)
