"""What h5py tells of one HDF5 file: its columns, where their bytes lie, and the rows of one block."""

import contextlib
import logging
import math
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiercache._base.extras import require
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import ints, starts_of
from tiercache._base.units import GIB, KIB, MIB, format_size
from tiercache._formats.common import tabular
from tiercache._formats.common.tabular import DamageError, Span, UnsupportedError
from tiercache._formats.reading.sparse_file import SparseFile
from tiercache.errors import ConfigError, DatasetError, TiercacheError

h5py = require("h5py", "hdf5")
log = logging.getLogger("tiercache")

Fetch = Callable[[list[Span]], list[bytes]]

MAX_BLOCK_BYTES = 8 * GIB
HEAD_BYTES = 8 * KIB
_BLOCK_BYTES = MIB
SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LEAST_READ_BYTES = 2 * KIB
_REFERENCE_BYTES = 16
_TREE_HEADER = struct.Struct("<4sBBH16x")
_TREE_WIDTH = 64


@dataclass(frozen=True)
class Kind:
    """A row's shape and type. Where it is `ragged`, each element is "bytes", or an "array" of that type."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    ragged: str | None

    def __str__(self) -> str:
        element = {None: "{}", "bytes": "variable-length bytes", "array": "variable-length {}"}[self.ragged]
        return element.format(self.dtype) + (f" of shape {self.shape}" if self.shape else "")

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        """The bytes of one row, or for a variable-length row, those of its elements' offsets."""
        return self.cells * (8 if self.ragged else self.dtype.itemsize)


@dataclass
class Column:
    """One HDF5 dataset. Its rows lie end to end from `offset`, or `offset` is -1 and they are decoded in blocks."""

    kind: Kind
    offset: int = -1
    blocks: list[tuple[int, int, list[Span]]] = field(default_factory=list)
    """The rows, decoded size and spans of each."""


class Hdf5Reader:
    """Serves h5py's reads, and remembers those that `parts` did not cover."""

    def __init__(self, info: ObjectInfo, fetch: Fetch, parts: Iterable[tuple[int, bytes]] = ()) -> None:
        self.info, self._fetch, self._parts = info, fetch, parts
        self.spans: list[Span] = []
        self._failure: BaseException | None = None

    def _clipped(self, offset: int, length: int) -> Span:
        return offset, min(max(length, _LEAST_READ_BYTES), self.info.size - offset)

    def _read(self, offset: int, length: int) -> bytes:
        try:
            self.spans.append(self._clipped(offset, length))
            return self._fetch(self.spans[-1:])[0][:length]
        except BaseException as error:
            self._failure = error
            raise

    def _read_ahead(self, offset: int, length: int) -> bytes:
        """Read a range, and if it is a node of a chunk tree, prefetch the children that h5py would read singly."""
        node = self._read(offset, length)
        key_bytes, rest = divmod(length - _TREE_HEADER.size - 8 * _TREE_WIDTH, _TREE_WIDTH + 1)
        if key_bytes > 0 and not rest:
            magic, kind, level, count = _TREE_HEADER.unpack_from(node)
            if (magic, kind) == (b"TREE", 1) and level and count <= _TREE_WIDTH:
                positions = range(_TREE_HEADER.size + key_bytes, length, key_bytes + 8)[:count]
                children = (int.from_bytes(node[at : at + 8], "little") for at in positions)
                with contextlib.suppress(TiercacheError):  # h5py's own read will meet it too
                    self._fetch([self._clipped(child, length) for child in children if child < self.info.size])
        return node

    @contextlib.contextmanager
    def opened(self, walks_trees: bool = False) -> Iterator[Any]:
        source = SparseFile(self.info.size, self._parts, self._read_ahead if walks_trees else self._read)
        try:
            with h5py.File(source, "r", rdcc_nbytes=0) as file:
                yield file
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError, SystemError) as error:
            if self._failure:  # the store's, which h5py may have reworded
                raise self._failure from None
            if isinstance(error, TiercacheError):
                raise
            raise DamageError(f"h5py fails near byte {source.last_offset} ({error})") from None


def _datasets(group: Any, path: str = "", above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield a group's datasets that have rows. Soft and external links, which could name local files, are skipped."""
    for name in group:
        if isinstance(name, str) and isinstance(group.get(name, getlink=True), h5py.HardLink):
            member = group[name]
            if isinstance(member, h5py.Group) and member not in (*above, group):
                yield from _datasets(member, f"{path}{name}/", (*above, group))
            elif isinstance(member, h5py.Dataset) and member.shape:
                yield path + name, member


def _chosen(datasets: dict[str, Any], columns: list[str] | None, url: str, is_first: bool) -> list[str]:
    if not datasets:
        raise DamageError("it has no dataset with rows, from byte 0 on")
    if columns and not is_first and (absent := set(columns) - datasets.keys()):
        raise DatasetError(f"the schemas disagree: {url} lacks the column {min(absent)!r}, which earlier files have")
    names = columns or list(datasets)
    tabular.check_known(names, datasets, url)
    (rows, count), *others = Counter(len(datasets[name]) for name in names).most_common()
    if not others:
        return names
    largest = max(datasets.values(), key=lambda dataset: dataset.nbytes)
    if columns or count == others[0][1] or len(largest) != rows:
        lengths = tabular.listed([f"{name} has {len(datasets[name]):,}" for name in names])
        raise DatasetError(f"the datasets of {url} differ in rows ({lengths}): choose some that agree with columns=")
    if is_first:
        left = tabular.listed([name for name in names if len(datasets[name]) != rows])
        log.warning(
            "tiercache: in %s, these do not have %d rows like the rest, and are not columns: %s", url, rows, left
        )
    return [name for name in names if len(datasets[name]) == rows]


def _kind(name: str, dataset: Any, url: str) -> Kind:
    element, shape = dataset.dtype.base, dataset.shape[1:] + dataset.dtype.shape
    inner = h5py.check_vlen_dtype(element)
    ragged = None if inner is None else "bytes" if inner in (str, bytes) else "array"
    dtype = np.dtype("u1" if ragged == "bytes" else inner if ragged else element)
    if dtype.hasobject or dataset.is_virtual or dataset.external:
        cause = "holds references or nested variable-length data" if dtype.hasobject else "is stored in other files"
        raise ConfigError(f"the dataset {name!r} of {url} {cause}: leave it out with columns=")
    return Kind(shape, np.lib.format.drop_metadata(dtype), ragged)


def _storage(dataset: Any) -> list[tuple[int, Span]]:
    """Each stored chunk's first row and span. A contiguous dataset is one."""
    chunks: list[tuple[int, Span]] = []
    if dataset.chunks:
        dataset.id.chunk_iter(lambda chunk: chunks.append((chunk.chunk_offset[0], (chunk.byte_offset, chunk.size))))
    elif dataset.id.get_storage_size() and (offset := dataset.id.get_offset()) is not None:
        chunks.append((0, (offset, dataset.id.get_storage_size())))
    return chunks


class _Heap:
    """Variable-length data lies in what no dataset's own storage covers. Only reading tells where each row's is,
    but writers append, so a share of the rows is fetched ahead with the same share of the heap.
    """

    def __init__(self, stored: Iterable[Span], file_bytes: int) -> None:
        taken = tabular.joined(stored)
        self._offsets = ints([0, *map(sum, taken)])
        self._starts = starts_of((ints([*(offset for offset, _ in taken), file_bytes]) - self._offsets).clip(0))
        self.size_bytes = int(self._starts[-1])

    def share(self, first: int, end: int, rows: int) -> Iterator[Span]:
        start, stop = self.size_bytes * first // rows, self.size_bytes * end // rows
        for gap in range(self._starts.searchsorted(start, "right") - 1, self._starts.searchsorted(stop)):
            low, high = max(start, int(self._starts[gap])), min(stop, int(self._starts[gap + 1]))
            yield int(self._offsets[gap] - self._starts[gap]) + low, high - low


def _column(dataset: Any, kind: Kind, storage: list[tuple[int, Span]], heap: _Heap | None) -> Column:
    rows, is_whole = len(dataset), bool(storage) and not dataset.chunks
    stored_bytes = kind.cells * _REFERENCE_BYTES if kind.ragged else kind.row_bytes
    # h5py converts some types as it reads them, such as strings padded with spaces.
    if is_whole and not kind.ragged and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True):
        offset, length = storage[0][1]
        if length != rows * stored_bytes:
            raise DamageError(f"its dataset at byte {offset} has {length} bytes, not {rows * stored_bytes}")
        return Column(kind, offset, [(rows, length, [])])
    row_bytes = max(1, kind.row_bytes + (heap.size_bytes // max(1, rows) if heap else 0))
    height = dataset.chunks[0] if dataset.chunks else 1
    height *= max(1, _BLOCK_BYTES // (height * row_bytes))
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    if max(chunk_bytes, min(height, rows) * row_bytes, rows * row_bytes // MIB) > MAX_BLOCK_BYTES:
        at = storage[0][1][0] if storage else 0
        raise UnsupportedError(
            f"a row of chunks of its dataset at byte {at} takes over the limit of {format_size(MAX_BLOCK_BYTES)}. "
            "To read it, write the file again with smaller chunks"
        )
    column, spans = Column(kind), defaultdict(list)
    for first, span in () if is_whole else storage:
        spans[first // height].append(span)
    for number, first in enumerate(range(0, rows, height)):
        count = min(height, rows - first)
        if is_whole:
            offset, length = storage[0][1]
            spans[number] = [(offset + length * first // rows, length * count // rows)]
        spans[number] += heap.share(first, first + count, rows) if heap else []
        column.blocks.append((count, max(1, count * row_bytes), tabular.joined(spans[number])))
    return column


def survey(reader: Hdf5Reader, columns: list[str] | None, is_first: bool) -> dict[str, Column]:
    url, size = reader.info.url, reader.info.size
    with reader.opened(walks_trees=True) as file:
        datasets = dict(_datasets(file))
        kinds = {name: _kind(name, datasets[name], url) for name in _chosen(datasets, columns, url, is_first)}
        is_ragged = any(kind.ragged for kind in kinds.values())
        storage = {name: _storage(datasets[name]) for name in (datasets if is_ragged else kinds)}
        spans = [span for chunks in storage.values() for _, span in chunks]
        if beyond := [offset for offset, length in spans if offset + length > size]:
            raise DamageError(f"it ends at byte {size}, inside or before its data at byte {min(beyond)}")
        heap = _Heap(spans, size)
        return {
            name: _column(datasets[name], kind, storage[name], heap if kind.ragged else None)
            for name, kind in kinds.items()
        }


def records(reader: Hdf5Reader, name: str, kind: Kind, rows: slice) -> list[bytes]:
    """Return the bytes of each element of ragged rows, or those of all other rows as one part."""
    with reader.opened() as file:
        values = file[name][rows]
    if not kind.ragged:
        return [values.astype(kind.dtype, copy=False).tobytes()]
    return list(values.flat) if kind.ragged == "bytes" else [np.asarray(it, kind.dtype).tobytes() for it in values.flat]
