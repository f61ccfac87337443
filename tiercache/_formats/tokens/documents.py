"""The documents in Megatron's and datatrove's token files, whose indexes say where each one ends."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import Columns, as_objects
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.progress import progress
from tiercache._base.ranges import Ints, Ranges, ints, starts_of
from tiercache._client.cache import Cache
from tiercache._client.client import Client
from tiercache._client.finding import FoundObjects
from tiercache._formats.base import Format, Indexing
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index, Manifest, digest
from tiercache._formats.tokens import token_indexes as indexes
from tiercache._formats.tokens.format import Tokens
from tiercache._formats.tokens.token_files import token_files
from tiercache._formats.tokens.token_headers import UnreadableError
from tiercache._order.lengths import Lengths
from tiercache.errors import ConfigError, DatasetError

_READ_DOCUMENTS = 1 << 20
_SAMPLED_DOCUMENTS = 5
_LOOKED_AT_OBJECTS = 64


def _index_url(url: str) -> str:
    return url + ".index" if url.lower().endswith(".ds") else url.rpartition(".")[0] + ".idx"


def are_indexed(cache: Cache, found: FoundObjects) -> bool:
    """Say whether the objects start with a token file that has an index of its documents beside it."""
    urls = (found.objects.urls[row] for row in range(min(len(found.objects), _LOOKED_AT_OBJECTS)))
    first = next((url for url in urls if url.lower().endswith((".bin", ".ds"))), None)
    return bool(first and Indexing(cache, found, {}, skips=False).beside([_index_url(first)], search=True))


def _numbers(job: Indexing, index: ObjectInfo, start: int, first: int, end: int) -> Ints:
    """Read the entries from `first` to `end` of an array of int64 that begins at the byte `start`."""
    raw = job.read([(index, start + 8 * first, 8 * (end - first))], exact=True)[0]
    if len(raw) != 8 * (end - first):
        raise UnreadableError(f"{index.url} is cut short")
    return np.frombuffer(raw, "<i8")


def _datatrove_ends(job: Indexing, index: ObjectInfo) -> Iterator[Ints]:
    count = -(-index.size // 8)
    for first in range(0, count, _READ_DOCUMENTS):
        yield _numbers(job, index, 0, first, min(first + _READ_DOCUMENTS, count))


def _megatron_ends(job: Indexing, index: ObjectInfo, width: int, tokens: int) -> Iterator[Ints]:
    """The index has each sequence's length, then each one's byte, and then the sequence that starts each document."""
    header = indexes.MEGATRON_HEADER
    *_, sequences, bounds = header.unpack(job.read([(index, 0, header.size)], exact=True)[0])
    for first in range(1, bounds, _READ_DOCUMENTS):
        ends = _numbers(job, index, header.size + 12 * sequences, first, min(first + _READ_DOCUMENTS, bounds))
        if ends[0] < 0 or ends[-1] > sequences or (np.diff(ends) < 0).any():
            raise UnreadableError(f"the documents of {index.url} are out of order")
        low, high = int(ends[0]), min(int(ends[-1]) + 1, sequences)
        yield np.append(_numbers(job, index, header.size + 4 * sequences, low, high) // width, tokens)[ends - low]


def _lengths(ends: Iterator[Ints], tokens: int, index: ObjectInfo) -> Lengths:
    parts, last = [], 0
    for some in ends:
        if ((lengths := np.diff(some, prepend=last)) < 0).any():
            raise UnreadableError(f"the documents of {index.url} are out of order")
        parts.append(Lengths.part(lengths))
        last = int(some[-1])
    if last != tokens:
        raise UnreadableError(f"it has {tokens:,} tokens, but the documents of {index.url} have {last:,}")
    return Lengths.joined(parts)


def _closer(job: Indexing, info: ObjectInfo, lengths: Lengths, dtype: np.dtype[Any]) -> int:
    """Return the token that ends a file's documents, judged by a few of them, or -1 if they end in different ones."""
    if not lengths.total:
        return -1
    step = max(1, lengths.count // (_SAMPLED_DOCUMENTS - 1))
    ends = np.unique(lengths.starts(np.append(np.arange(1, lengths.count, step), lengths.count)))
    reads = [(info, (end - 1) * dtype.itemsize, dtype.itemsize) for end in ends[ends > 0].tolist()]
    lasts = np.unique(np.frombuffer(b"".join(job.read(reads, exact=True)), dtype))
    return int(lasts[0]) if len(lasts) == 1 else -1


class TokenDocuments(Format):
    """A sample is one document. `closers` has, for each file, the token that ends all of its documents, or -1."""

    name = "documents"
    warms_whole_objects = True

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self.dtype, self.lengths = np.dtype(manifest.meta["dtype"]), Lengths(manifest.arrays)
        self.closers: Ints = manifest.arrays["closers"]
        assert manifest.starts is not None
        self._first_tokens = self.lengths.starts(manifest.starts)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name: Tokens.checked_options(options | {"seq_len": 1})[name] for name in options}

    @classmethod
    def objects_of(cls, found: FoundObjects) -> ObjectTable:
        return token_files(found, reads_text=False)

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        urls = list(job.found.objects.urls)
        ends = job.beside([_index_url(url) for url in urls if url.lower().endswith(".ds")], search=True)
        return list(dict.fromkeys(indexes.side_files(job, urls) + ends))

    @classmethod
    def index(cls, job: Indexing) -> Index:
        table, sides = cls.objects_of(job.found), {info.url: info for info in job.side_files}
        described, dtype = indexes.descriptions(job, table.rows()), job.options.get("dtype")
        indexes.report_missing(job)
        rows, closers, parts = [], [], list[Arrays]()
        with progress("reading indexes", len(table), " files") as bar:
            for row, info in enumerate(table.rows()):
                if info.url not in described or (index := sides.get(_index_url(info.url))) is None:
                    raise ConfigError(
                        f"{info.url} has no index of its documents, as Megatron's .idx and datatrove's .ds.index are: "
                        "open it as windows, with tiercache.dataset(url, seq_len=..., eos=...)"
                    )
                try:
                    own = cls._dtype(info, described[info.url], dtype)
                    tokens = info.size // own.itemsize
                    is_datatrove = index.url.endswith(".index")
                    ends = (
                        _datatrove_ends(job, index)
                        if is_datatrove
                        else _megatron_ends(job, index, own.itemsize, tokens)
                    )
                    lengths = _lengths(ends, tokens, index)
                except UnreadableError as error:
                    job.damaged(f"{info.url} is not a whole token file: {error}")
                    continue
                dtype = own.str if info.size else dtype
                rows.append(row)
                closers.append(_closer(job, info, lengths, own))
                parts.append(lengths.store())
                bar.update()
        arrays = Lengths.joined(parts).store() | {"closers": ints(closers)}
        counts, identity = ints([len(part["lengths.short"]) for part in parts]), [dtype, digest(*arrays.values())]
        return Index(table.take(ints(rows)), counts, arrays, {"dtype": dtype or "<u2"}, identity)

    @staticmethod
    def _dtype(info: ObjectInfo, described: indexes.Described | None, asked: str | None) -> np.dtype[Any]:
        """`asked` is the user's type, or else that of the files before this one."""
        if described is None:
            raise UnreadableError("its .idx file is cut short, or names no known type")
        if described.dtype is None and asked is None and info.size:
            raise UnreadableError(
                f"its {info.size:,} bytes are not the {described.tokens:,} tokens of {described.source}"
            )
        dtype = np.dtype(asked or "<u2") if described.dtype is None else described.dtype
        if dtype.kind == "f":
            raise DatasetError(f"{info.url} holds {dtype}, as {described.source} says, and documents are whole numbers")
        if asked and dtype.str != asked and {dtype.str, asked} != {"<i4", "<u4"}:
            raise DatasetError(
                f"{info.url} holds {dtype}, not {np.dtype(asked)}, as {described.source} says: a dataset has one "
                "dtype, so leave dtype out, or name only the files of one type"
            )
        if described.tokens * dtype.itemsize != info.size:
            raise UnreadableError(f"it has {info.size:,} bytes, but {described.source} has {described.tokens:,} tokens")
        return dtype

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        rows, width = self.manifest.place(indices)[0], self.dtype.itemsize
        starts = self.lengths.starts(indices) - self._first_tokens[rows]
        return Ranges.of(rows, starts * width, self.lengths.sizes(indices) * width)

    def load(self, indices: Ints, read: Read) -> Columns:
        records = self.records(indices, read)
        tokens = np.frombuffer(bytearray().join(records), self.dtype)
        return {"tokens": as_objects(np.split(tokens, starts_of(self.lengths.sizes(indices))[1:-1]))}
