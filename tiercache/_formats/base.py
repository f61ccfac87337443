"""What a format provides: an index of some objects, and from it, byte ranges and samples."""

import contextlib
import functools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tiercache._base import signatures
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import Columns
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges
from tiercache._base.strings import Strings
from tiercache._base.units import MIB
from tiercache._base.urls import without_query
from tiercache._client import freshness
from tiercache._client.cache import Cache
from tiercache._client.client import Client
from tiercache._client.finding import FoundObjects
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Table, Wanted
from tiercache._cost.usage import Counting
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.reading.inflating import Inflated, inflated
from tiercache._order.layout import Layout
from tiercache.errors import AccessError, DatasetError, NotFoundError

log = logging.getLogger("tiercache")

_TURN_BYTES, _TURN_READS = 256 * MIB, 1024


def with_remedy(problem: str) -> str:
    """Add the advice to skip, unless the problem gives its own remedy after ". To read it, "."""
    return problem if ". To read it, " in problem else f'{problem}. Mend it, or leave it out with on_error="skip"'


class NotIndexedError(DatasetError):
    """Samples cannot be numbered without a scan, and the request allows none."""


@dataclass
class Indexing:
    """One request for an index. With `thorough`, nothing is left to be indexed when it is read."""

    cache: Cache
    found: FoundObjects
    options: dict[str, Any]
    skips: bool
    thorough: bool = False
    may_scan: bool = True
    skipped: list[str] = field(default_factory=list)
    side_files: list[ObjectInfo] = field(default_factory=list)

    @property
    def client(self) -> Client:
        return self.cache.client

    def beside(self, urls: Sequence[str], search: bool) -> list[ObjectInfo]:
        """Those of `urls` that were listed along with the data. With `search`, the rest are looked for."""
        listed = tuple(self.found.listings)
        infos = {url: self.found.neighbour(url) for url in urls}
        unknown = [url for url, info in infos.items() if info is None and search and not url.startswith(listed)]
        # Side files come for all of the data or for none, so the first tells whether to ask for the others.
        if unknown and self._look_for(unknown[0]):
            try:
                infos |= zip(unknown, self.client.stat(unknown), strict=True)
            except (NotFoundError, AccessError):
                infos |= {url: self._look_for(url) for url in unknown}
        return [info for info in infos.values() if info]

    def _look_for(self, url: str) -> ObjectInfo | None:
        """The daemon forgets what is absent, so the metadata store remembers it, or every rank would ask the store."""
        name = f"absent 1 {self.client.endpoints(self.found.objects)} {url}"
        note, settings = self.client.get_metadata(name), self.client.settings
        asked_after = freshness.asked_after(url) if settings.explicit_metadata_ttl is None else None
        if note and note.meta["at"] > (asked_after or 0) and 0 <= time.time() - note.meta["at"] < settings.metadata_ttl:
            freshness.note_used(url, note.meta["at"])
            return None
        info, asked_at = None, time.time()
        try:
            listing = self.client.listing_file(url)
            info, asked_at = ObjectTable.load(listing.arrays).find(url), listing.meta.get("asked_at", 0.0)
        except AccessError:
            with contextlib.suppress(NotFoundError, AccessError):
                info = self.client.stat([url])[0]
        if info is None:
            self.client.put_metadata(name, ArrayFile.build({"at": asked_at, "url": signatures.hidden(url)}, {}))
            freshness.note_used(url, asked_at)
        return info

    def damaged(self, problem: str) -> None:
        """Raise, or where the user chose to skip, record what is left out."""
        if not self.skips:
            raise DatasetError(with_remedy(problem))
        self.skipped.append(signatures.hidden(problem))

    def not_indexed(self) -> NotIndexedError:
        return NotIndexedError(f"{self.found.description} is not indexed yet: make a manifest with `tiercache index`")

    def read(self, reads: Sequence[tuple[ObjectInfo, int, int]], exact: bool = False) -> list[bytes]:
        """The bytes at each offset and length, or fewer at the object's end. If `exact`, no others are fetched."""
        if not reads:
            return []
        offsets = [min(offset, info.size) for info, offset, _ in reads]
        lengths = [min(length, info.size - at) for (info, _, length), at in zip(reads, offsets, strict=True)]
        ranges, sink = Ranges.of(np.arange(len(reads)), offsets, lengths), Slices()
        wanted = Wanted([read[0] for read in reads], ranges, is_exact=exact)
        self.client.read(wanted, sink, indexing=True)
        return sink.result()

    def read_in_turns(self, reads: Sequence[tuple[ObjectInfo, int, int]]) -> Iterator[bytes]:
        """Yield what an exact `read` would return, with only a bounded part of it in memory at a time."""
        weights = [max(length, _TURN_BYTES // _TURN_READS) for _, _, length in reads]
        rest = Ranges.of(np.arange(len(reads)), np.zeros(len(reads)), weights)
        while len(rest):
            now, rest = rest.split_at(_TURN_BYTES)
            yield from self.read([reads[row] for row in now.rows.tolist()], exact=True)

    def heads(self, objects: Sequence[ObjectInfo], limit_bytes: int) -> dict[str, bytes]:
        """The first bytes of each object, by URL."""
        heads = self.read([(info, 0, limit_bytes) for info in objects])
        return {info.url: head for info, head in zip(objects, heads, strict=True)}


def warn_left_out(objects: ObjectTable, why: str, advice: str) -> None:
    """Warn of objects that may be data, but give no samples."""
    if len(objects):
        first = without_query(objects.urls[0])
        log.warning("tiercache: %d objects %s, and are left out, first: %s. %s", len(objects), why, first, advice)


def fetched(client: Client, table: Table, ranges: Ranges) -> list[bytes]:
    """Read exactly these ranges, which a decoder needs besides its block's. They count as neither hit nor miss."""
    wanted, sink = Wanted(table, ranges, is_exact=True, counting=Counting.UNCOUNTED), Slices()
    client.read(wanted, sink)
    return sink.result()


class Format(ABC):
    """Maps a dataset's samples to byte ranges. In a compressed object, offsets count inflated bytes."""

    name: ClassVar[str]
    warms_whole_objects: ClassVar[bool] = False
    """Whether an epoch reads nearly all of `objects_of`, so that `warm` fetches those and needs no index."""
    guesses_decoded_sizes: ClassVar[bool] = False
    """Whether its blocks tell their decoded size only when they are read."""
    is_lazy = False
    """Whether some offsets are only learned by reading."""
    is_scattered = False
    """Whether some samples lie in pieces all over their object, which is then best fetched whole."""
    is_seeded = False
    """Whether a sample's ranges depend on its seed."""
    overlaps: ClassVar[bool] = False
    """Whether neighbouring samples share bytes, and each is worked out by itself, as clips are."""
    loads_what_it_locates = False
    """Whether `load` is one read, of the very ranges that `locate` gives."""
    gathers = False
    """Whether `load` copies all of its samples in one call, without the GIL."""
    loaded_bytes = 0
    """The size of a loaded sample, where that is far more than what is read for it."""
    tokens_per_sample: float | None = None
    array_field: tuple[str, np.dtype[Any]] | None = None
    """The name and type of a sample's only field, where that is its span as an array."""
    whole_field: ClassVar[str | None] = None
    """The field whose value is a sample's span as it is, where `load` makes the others without reading."""

    def __init__(self, manifest: Manifest, client: Client) -> None:
        self.manifest, self._client = manifest, client
        self._inflated = Inflated.of(manifest, client, self.inflate) if "inflated" in manifest.arrays else None
        self._keys = Strings.load(manifest.arrays, "keys") if "keys.text" in manifest.arrays else None
        if manifest.is_signed:
            for name in ("load", "locate", "keys"):  # whose errors name objects
                setattr(self, name, signatures.hiding()(getattr(self, name)))

    @classmethod
    def inflate(cls, url: str, data: bytes) -> bytes:
        """The contents of an object that is compressed whole, or a `CompressionError`."""
        return inflated(url, data)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The options as JSON values, or a `ConfigError`. Their names are already known to be right."""
        return options

    @classmethod
    def objects_of(cls, found: FoundObjects) -> ObjectTable:
        """Return the objects that `warm` and `estimate` count on reading whole while there is no index."""
        return found.where()

    @classmethod
    def narrowed(cls, saved: Manifest, job: Indexing) -> Index | None:
        """Return a saved manifest's index under the job's options, or None where it serves only its own."""
        return None

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        """Objects other than the found ones whose contents the index depends on."""
        return []

    @classmethod
    @abstractmethod
    def index(cls, job: Indexing) -> Index: ...

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        """Return one byte range for each sample, by default from the index's `offsets` and `lengths`.

        Unless `exact`, a format that indexes lazily may guess.
        """
        arrays = self.manifest.arrays
        return Ranges.of(self.manifest.place(indices)[0], arrays["offsets"][indices], arrays["lengths"][indices])

    def runs(self, first: Ints, last: Ints) -> Ranges:
        """Return the range from each first sample to each last, which lie in one object."""
        starts = self.spans(first, exact=False)
        starts.lengths = self.spans(last, exact=False).ends - starts.offsets
        return starts

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        """Return where samples are stored, as `SampleSource.locate` does. A sample may have any number of ranges."""
        runs = None if run_ends is None or self.manifest.starts is None else self.runs(*run_ends)
        located = Located(Wanted(self.manifest.table, self.spans(indices, exact)), runs)
        return self._inflated.locate(located) if self._inflated else [located]

    def layout(self, whole_objects: bool) -> Layout:
        manifest = self.manifest
        if manifest.starts is None:
            return Layout.of_singles(manifest.samples, manifest.table.size_bytes)
        layout = Layout.of_objects(np.diff(manifest.starts), manifest.objects.sizes, whole_objects)
        if self._inflated:
            layout.block_runs[self._inflated.is_compressed & (layout.block_runs > 0)] = 1
        return layout

    def stored_ranges(self) -> Ranges:
        """Return what an epoch needs from the store, with no work for each sample."""
        manifest = self.manifest
        if manifest.starts is None:
            ranges = self.spans(np.arange(manifest.samples))
        else:
            rows = np.flatnonzero(np.diff(manifest.starts))
            ranges = self.runs(manifest.starts[rows], manifest.starts[rows + 1] - 1)
        if self._inflated is None:
            return ranges
        whole, sizes = self._inflated.is_compressed[ranges.rows], manifest.objects.sizes[ranges.rows]
        return Ranges.of(ranges.rows, np.where(whole, 0, ranges.offsets), np.where(whole, sizes, ranges.lengths))

    def decoded_bytes(self) -> int:
        """Return about how much derived data the samples are read from."""
        return int(self._inflated.derived.blocks.sizes.sum()) if self._inflated else 0

    def inflating(self, read: Read) -> Read:
        """Return the function for `load` to read with, to which compressed objects look like plain ones."""
        return functools.partial(self._inflated.read, read) if self._inflated else read

    def load(self, indices: Ints, read: Read) -> Columns:
        """Return the samples as columns. By default each is its key, and its span as the `whole_field`."""
        return {"__key__": self.keys(indices), self.whole_field or "data": self.records(indices, read)}

    def load_once(self, indices: Ints, parts: list[bytes], read: Read) -> Columns:
        """Load samples of one run that no reader will want again. `parts` are the run's stored bytes, or are empty."""
        return self.load(indices, self.inflating(read))

    def recipe(self) -> object:
        """Return what decides the samples besides their objects and the options, as a JSON value."""
        return None

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        """Return columns that include this one, reading as little else as the format allows."""
        return self.load(indices, read)

    def column_types(self) -> dict[str, str] | None:
        """Return the type of each known column, where `columns` can choose among them. See `narrowing`."""
        return None

    def as_written(self, name: str, indices: Ints, read: Read) -> list[str] | None:
        """Return a column's text in the file, where its values would be spelt otherwise, as 1.10 would."""
        return None

    def records(self, indices: Ints, read: Read) -> list[bytes]:
        """Return the bytes of each sample's span."""
        read(Wanted(self.manifest.table, self.spans(indices)), sink := Slices())
        return sink.result()

    def keys(self, indices: Ints) -> list[str]:
        """Return the index's `keys`. Where it has none, a key is the sample's object, and its number in that."""
        if self._keys is not None:
            return self._keys.pick(indices)
        if self.manifest.starts is None:
            return self.manifest.relative_keys(indices)
        rows, numbers = self.manifest.place(indices)
        names = self.manifest.relative_keys(rows)
        return [f"{name}:{number}" for name, number in zip(names, numbers.tolist(), strict=True)]
