"""Arrow's IPC files (Feather v2) and streams. A block is the chosen columns of one record batch.

Its spans are whole messages (the schema, and the dictionaries in force), then the batch's header, then
the chosen buffers. Put together again, with zeros for the other buffers, they are a stream that pyarrow reads.
"""

import contextlib
import functools
import logging
import struct
from collections.abc import Iterator

import numpy as np

from tiercache._base.objects import ObjectInfo
from tiercache._base.units import KIB, MIB
from tiercache._formats import registry
from tiercache._formats.arrow.messages import BATCH, CONTINUATION, DICTIONARY, SCHEMA, IpcMessage, footer_blocks, prefix
from tiercache._formats.arrow.schema import Fields
from tiercache._formats.arrow.sizes import check_block_size
from tiercache._formats.arrow.tables import FAILURES, MAX_METADATA_BYTES, ArrowTables, Decoded, Gathered, Part
from tiercache._formats.arrow.types import pa
from tiercache._formats.base import Indexing
from tiercache._formats.common import tabular
from tiercache._formats.common.tabular import DamageError, OtherFormatError, Span, UnsupportedError, Walk
from tiercache._formats.manifest import Index

log = logging.getLogger("tiercache")

_MAGIC = b"ARROW1"
_TAIL = struct.Struct("<I6s")
_PADDING_BYTES = 64
# A stream has no table of contents, so each header costs a round trip. Small batches are cheaper to read through.
_SMALL_BATCH_BYTES = 256 * KIB
_AHEAD_BYTES = 4 * MIB


@contextlib.contextmanager
def _parsing(what: str, offset: int) -> Iterator[None]:
    try:
        yield
    except (struct.error, RecursionError, *FAILURES) as error:
        raise DamageError(f"its {what} at byte {offset} is damaged ({str(error).strip()})") from None


class _Messages:
    """Finds the messages of one object."""

    def __init__(self, info: ObjectInfo) -> None:
        self._url, self._size = info.url, info.size
        self._held_at, self._held = 0, b""

    def read(self, offset: int, length: int, ahead: int = 0) -> Walk[bytes]:
        if offset + length > self._size:
            raise DamageError(f"it ends at byte {self._size}, inside the message at byte {offset}")
        if not self._held_at <= offset <= self._held_at + len(self._held) - length:
            self._held_at, (self._held,) = offset, (yield [(offset, max(length, ahead))])
        return self._held[offset - self._held_at : offset - self._held_at + length]

    def header(self, offset: int, ahead: int = 0) -> Walk[bytes]:
        """The header of the message at an offset, or nothing at the end of the stream."""
        head = yield from self.read(offset, min(8, max(4, self._size - offset)), ahead)
        with _parsing("message", offset):
            skip, length = prefix(head)
        if length > MAX_METADATA_BYTES:
            raise DamageError(f"it is not Arrow IPC data at byte {offset}, where it has {head!r}")
        return (yield from self.read(offset, skip + length, ahead)) if length else b""

    def message(self, offset: int, header: bytes) -> IpcMessage:
        with _parsing("message", offset):
            message = IpcMessage(offset, header)
        if message.end > self._size:
            raise DamageError(f"it ends at byte {self._size}, inside the message at byte {offset}")
        return message

    def of_stream(self, offset: int, wants_all: bool) -> Walk[list[IpcMessage]]:
        messages: list[IpcMessage] = []
        ahead = 0
        while offset < self._size and (header := (yield from self.header(offset, ahead))):
            messages.append(last := self.message(offset, header))
            is_small = wants_all and last.kind == BATCH and last.end - offset < _SMALL_BATCH_BYTES
            # Headers are nearly all of one size, so that much is asked for at once.
            offset, ahead = last.end, _AHEAD_BYTES if is_small else len(header)
        if self._size - offset > 8:
            raise DamageError(f"its stream ends at byte {offset}, but the file goes on to byte {self._size}")
        if offset == self._size:  # which the format allows, though every writer that is closed leaves one
            log.warning("tiercache: %s has no end marker at byte %d, so it may be cut short", self._url, offset)
        return messages

    def of_file(self) -> Walk[list[IpcMessage]]:
        end = self._size - _TAIL.size
        length, magic = _TAIL.unpack((yield from self.read(max(0, end), _TAIL.size)))
        if magic != _MAGIC or length > min(end, MAX_METADATA_BYTES):
            raise DamageError(f"it is cut short: there is no footer before byte {self._size}")
        footer = yield from self.read(end - length, length)
        with _parsing("footer", end - length):
            spans = footer_blocks(footer)
            if not all(offset > 0 and 0 < size <= MAX_METADATA_BYTES for offset, size in spans):
                raise ValueError("a batch lies outside the file")
        headers = yield spans
        return [self.message(offset, header) for (offset, _), header in zip(spans, headers, strict=True)]


def _parts(messages: list[IpcMessage], schema: IpcMessage, chosen: set[int]) -> Iterator[Part]:
    with _parsing("schema", schema.offset):
        counts = schema.buffer_counts()
    dictionaries: dict[int, list[Span]] = {}
    for message in messages:
        with _parsing("message", message.offset):
            if message.kind == DICTIONARY:
                number, adds = message.dictionary
                earlier = dictionaries[number] if adds and number in dictionaries else []
                dictionaries[number] = [*earlier, (message.offset, message.end - message.offset)]
            elif message.kind != BATCH:
                raise ValueError("it is not a record batch")
            elif rows := message.rows:
                buffers = tabular.joined(message.buffers(counts, chosen), _PADDING_BYTES)
                # pyarrow wants the start of every dictionary before any addition.
                context = [spans[0] for spans in dictionaries.values()]
                context += [span for spans in dictionaries.values() for span in spans[1:]]
                size_bytes = sum(length for _, length in buffers) * (2 if message.is_compressed else 1)
                size_bytes += rows * (8 + len(chosen))
                check_block_size(size_bytes, f"the batch at byte {message.offset}")
                first, header = ((it.offset, it.body - it.offset) for it in (schema, message))
                yield rows, size_bytes, [first, *context, header, *buffers]


def _read_headers(columns: list[str] | None, info: ObjectInfo) -> Walk[tuple[Fields, list[Part]]]:
    if info.size < 8:
        raise DamageError(f"it ends at byte {info.size}, too soon for Arrow data")
    finder = _Messages(info)
    head = yield from finder.read(0, 8, ahead=_PADDING_BYTES + 8)
    if head.startswith(b"FEA1"):
        raise UnsupportedError(
            "it starts with FEA1 at byte 0, so it is Feather version 1. To read it, save it as version 2"
        )
    start = 0
    if head.startswith(_MAGIC):  # writers pad that to their alignment
        start = 8
        while start < _PADDING_BYTES and not any((yield from finder.read(start, 8))):
            start += 8
    try:
        header = yield from finder.header(start)
        first = finder.message(start, header)
        with _parsing("schema", start):
            if first.kind != SCHEMA:
                raise ValueError("it is another message")
            fields = [(field.name, field.type) for field in pa.ipc.read_schema(pa.py_buffer(header))]
    except DamageError:
        if head.startswith((_MAGIC, CONTINUATION)):
            raise
        raise OtherFormatError(f"it has {head!r} at byte 0, which is not how Arrow IPC data starts") from None
    chosen = {number for number, (name, _) in enumerate(fields) if columns is None or name in columns}
    messages = yield from finder.of_file() if start else finder.of_stream(first.end, len(chosen) == len(fields))
    return fields, list(_parts(messages, first, chosen))


def _inflated_dictionary_bytes(data: bytes, schema: IpcMessage) -> int:
    with _parsing("dictionary", 0):
        message = IpcMessage(0, data[: sum(prefix(data))])
        return message.inflated_bytes(memoryview(data)[message.body :], schema)


class Arrow(ArrowTables):
    name = "arrow"
    guesses_decoded_sizes = True

    @classmethod
    def index(cls, job: Indexing) -> Index:
        files, columns = registry.objects_of(job.found, cls.name), job.options.get("columns")
        gathered = Gathered(files, columns)
        for row, (fields, parts) in tabular.walked(job, cls.name, files, functools.partial(_read_headers, columns)):
            gathered.add(row, fields, parts)
        return gathered.index({}, {})

    @staticmethod
    def _batch(parts: list[tuple[int, bytes]]) -> tuple[int, IpcMessage]:
        """Which of a block's parts is the header of its batch, and that message."""
        number = next(at for at, (offset, data) in enumerate(parts) if IpcMessage(offset, data).kind == BATCH)
        return number, IpcMessage(*parts[number])

    def _offset(self, parts: list[tuple[int, bytes]]) -> int:
        return self._batch(parts)[1].offset

    def _decoded(self, block: int, parts: list[tuple[int, bytes]]) -> Decoded:
        names = pa.ipc.read_schema(pa.py_buffer(parts[0][1])).names
        if not (chosen := [number for number, name in enumerate(names) if name in self._schema.names]):
            return Decoded({}, {})
        number, batch = self._batch(parts)
        lead = b"".join(data for _, data in parts[: number + 1])
        stream = np.zeros(len(lead) + batch.end - batch.body, np.uint8)  # pages that stay zero take no memory
        for offset, data in [(batch.body - len(lead), lead), *parts[number + 1 :]]:
            stream[len(lead) + offset - batch.body :][: len(data)] = np.frombuffer(data, np.uint8)
        schema = IpcMessage(*parts[0])
        size_bytes = sum(_inflated_dictionary_bytes(data, schema) for _, data in parts[1:number])
        check_block_size(size_bytes + batch.inflated_bytes(stream[len(lead) :], schema, chosen), "it")
        options = pa.ipc.IpcReadOptions(included_fields=chosen, use_threads=False)
        table = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_all()
        return Decoded(dict(zip(table.column_names, table.columns, strict=True)), {})
