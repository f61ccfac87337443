"""Tar shards in WebDataset's convention, indexed at once or, where counts are known, as they are read.

A shard may be compressed whole.
"""

import contextlib
import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.columns import ABSENT, Columns
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints, Ranges, expand, ints, starts_of
from tiercache._client.client import Client
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Table, Wanted
from tiercache._formats.base import Indexing, with_remedy
from tiercache._formats.common import shard_counts
from tiercache._formats.common.counted import RecentShards, check_inflation, inflated_by_names
from tiercache._formats.common.scanned import ShardedFormat
from tiercache._formats.diagnosis import diagnosed
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.webdataset import tar, tar_idx
from tiercache._formats.webdataset.scanner import Scanner, TarMethod
from tiercache._formats.webdataset.shard_index import IN_ORDER, LINKED, ShardIndex
from tiercache._order.layout import RUN_BYTES
from tiercache.errors import ConfigError, DatasetError

_WHOLE_SHARD_RUNS = 4


class _Members(NamedTuple):
    """Some samples' `members`, which are rows of an index, with each one's sample and the read that holds it.

    A sample is one read, or in a scattered shard one for each member. Reads are tagged with their samples' positions.
    """

    shard_index: ShardIndex
    owners: Ints
    members: Ints
    scattering: NDArray[np.int8]
    reads: Ranges
    read_numbers: Ints


def _hulls(reads: Ranges) -> Ranges:
    """For each tag, the range from the first byte of its reads to the last."""
    if not len(reads) or reads.tags[-1] == len(reads) - 1:
        return reads
    groups = np.flatnonzero(np.diff(reads.tags, prepend=-1))
    starts = np.minimum.reduceat(reads.offsets, groups)
    return Ranges.of(reads.rows[groups], starts, np.maximum.reduceat(reads.ends, groups) - starts)


def _nth(reads: Ranges, places: Ints) -> Ranges:
    """For each tag, its read at that place, or its last."""
    tags = np.arange(len(places))
    return reads[np.minimum(reads.tags.searchsorted(tags) + places, reads.tags.searchsorted(tags, "right") - 1)]


class _Fields:
    """Applies the option `fields` to shards. It tells a wrong extension from samples that lack a member."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._wanted: dict[str, list[str]] = dict(options.get("fields", []))
        self._seen: set[str] = set()

    def applied(self, index: ShardIndex, url: str) -> tuple[ShardIndex, list[str]]:
        """The index with only those fields, and what is wrong with the samples that this leaves out."""
        if not self._wanted:
            return index, []
        self._seen |= index.extensions()
        index, problems = index.renamed(self._wanted)
        return index, [f"in {url}, {problem}" for problem in problems]

    def check(self, problem: str) -> None:
        """Raise if no sample so far has had some field. `problem` describes the first that lacks one."""
        for name, extensions in self._wanted.items():
            if self._seen.isdisjoint(extensions):
                raise DatasetError(
                    f"{problem}. No sample that was read has the extension {' or '.join(extensions)}: "
                    f"in fields, give {name!r} one of {', '.join(sorted(self._seen)[:20])}"
                )


class WebDatasetFormat(ShardedFormat):
    name = "webdataset"
    method = TarMethod()
    files_are_called = ".tar shards"
    sample_gap_bytes = 2 * tar.BLOCK  # a header, and the padding of the member before it

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self.is_lazy = "members" not in manifest.arrays
        self._index = _LazyIndex(manifest, client) if self.is_lazy else ShardIndex.load(manifest.arrays)
        self.is_scattered = "scattering" in manifest.arrays
        self.loads_what_it_locates = not (self.is_lazy or self.is_scattered) and self._inflated is None
        # Offsets from an `.idx` file are held to the header before each member.
        self._header_bytes = tar.BLOCK if manifest.meta.get("from_idx") else 0

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        checked = shard_counts.checked_option(options)
        if "fields" in options:
            fields = options["fields"]
            texts = [*fields, *fields.values()] if isinstance(fields, Mapping) else []
            if not texts or not all(isinstance(text, str) and text for text in texts) or "__key__" in fields:
                raise ConfigError(f'fields cannot be {fields!r}: map names to extensions, like {{"image": "jpg;png"}}')
            checked["fields"] = [
                [name, [part.strip().lstrip(".").lower() for part in text.split(";")]] for name, text in fields.items()
            ]
        return checked

    @staticmethod
    def identity(options: dict[str, Any]) -> object:
        return sorted(options.get("fields", []))

    @classmethod
    def joined(cls, parts: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
        return ShardIndex.join(list(map(ShardIndex.load, parts))).store()

    @classmethod
    def is_estimated_by_opening(cls, job: Indexing) -> bool:
        return any(info.url.endswith(".idx") for info in job.side_files)

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        if job.skips or "samples_per_shard" in job.options:
            return []
        shards = cls.objects_of(job.found)
        return tar_idx.files(job, shards) + ([] if job.thorough else shard_counts.count_files(job, shards))

    @classmethod
    def index(cls, job: Indexing) -> Index:
        shards = cls.objects_of(job.found)
        stated, source = shard_counts.stated_counts(job, shards)
        listed: dict[int, ShardIndex] = {}
        for row, told in tar_idx.indexes(job, shards):
            if isinstance(told, ShardIndex):
                listed[row] = told
            elif not stated[row]:
                stated[row], source = told, source or "its .idx file"
        # What is skipped must be known before samples can be numbered.
        unknown = [
            row for row, count in enumerate(stated) if row not in listed and (not count or job.thorough or job.skips)
        ]
        scanner = Scanner(job.client, Table.of(shards))
        if not job.may_scan and not all(map(scanner.has_scanned, unknown)):
            raise job.not_indexed()
        indexes: dict[int, ShardIndex] = {}
        problems: dict[int, list[str]] = {}
        fields = _Fields(job.options)
        # Closed at once on an error, so that the daemon stops fetching ahead.
        with contextlib.closing(scanner.indexes(unknown, announces=True)) as scanned:
            for row, index in itertools.chain(listed.items(), scanned):
                if isinstance(index, str):
                    problems[row] = [diagnosed(job, shards[row], cls.name, index)]
                else:
                    indexes[row], problems[row] = fields.applied(index, shards.urls[row])
                    if "samples_per_shard" in job.options:
                        count = len(indexes[row]) + len(problems[row])
                        shard_counts.check(job, shards.urls[row], count, stated[row], source)
                    if problems[row] and not job.skips:
                        fields.check(problems[row][0])
                if problems[row] and not job.skips:
                    job.damaged(problems[row][0])
        if incomplete := [problem for row in sorted(indexes) for problem in problems[row][:1]]:
            fields.check(incomplete[0])
        for problem in (problem for row in sorted(problems) for problem in problems[row]):
            job.damaged(problem)
        identity = cls.identity(job.options)
        inflated = inflated_by_names(shards)
        inflated[list(scanner.inflated)] = list(scanner.inflated.values())
        if len(unknown) + len(listed) < len(shards):
            counts = ints([len(indexes[row]) if row in indexes else count or 0 for row, count in enumerate(stated)])
            return Index(shards, counts, meta={"counted_by": source}, identity=identity, inflated=inflated)
        rows = sorted(indexes)
        joined = ShardIndex.join([indexes[row] for row in rows] or [ShardIndex.of([])])
        counts = ints([len(indexes[row]) for row in rows])
        meta = {"from_idx": True} if listed else {}
        return Index(shards.take(ints(rows)), counts, joined.store(), meta, identity, inflated=inflated[rows])

    @classmethod
    def narrowed(cls, saved: Manifest, job: Indexing) -> Index | None:
        """A manifest that has every member of its tars, as those of `tiercache pack` do, serves any `fields`."""
        options = job.options
        if "members" not in saved.arrays or "fields" in saved.meta["options"] or "fields" not in options:
            return None
        whole, parts, starts = ShardIndex.load(saved.arrays), [], saved.arrays["starts"]
        fields, problems = _Fields(options), []
        for url, (first, end) in zip(saved.objects.urls, itertools.pairwise(starts.tolist()), strict=True):
            part, incomplete = fields.applied(whole.part(first, end), url)
            parts.append(part)
            problems += incomplete
        if problems:
            fields.check(problems[0])
        for problem in problems:
            job.damaged(problem)
        arrays, counts = ShardIndex.join(parts).store(), ints(list(map(len, parts)))
        meta = {name: value for name, value in saved.meta.items() if name in ("from_idx", "classes")}
        return Index(saved.objects, counts, arrays, meta, cls.identity(options), inflated=saved.arrays.get("inflated"))

    def _members(self, indices: Ints) -> _Members:
        rows, numbers = self.manifest.place(indices)
        index = self._index
        if isinstance(index, _LazyIndex):
            index, indices = index.gather(rows, numbers), np.arange(len(indices))
        counts = index.firsts[indices + 1] - index.firsts[indices]
        owners, place = expand(counts)
        members, scattering = index.members[index.firsts[indices][owners] + place], index.scattering[indices]
        starts_a_read = (place == 0) | (scattering[owners] != IN_ORDER)
        groups = np.flatnonzero(starts_a_read)
        starts = np.minimum.reduceat(members[:, 1], groups) - self._header_bytes
        ends = np.maximum.reduceat(members[:, 1] + members[:, 2], groups)
        reads = Ranges(rows[owners[groups]], starts, ends - starts, owners[groups])
        return _Members(index, owners, members, scattering, reads, starts_a_read.cumsum() - 1)

    def _known(self, rows: Ints) -> Ints:
        """The positions of the rows whose members can be located without reading."""
        return np.flatnonzero(self._index.knows(rows)) if isinstance(self._index, _LazyIndex) else np.arange(len(rows))

    def _reads(self, indices: Ints, exact: bool) -> Ranges:
        """The ranges that hold these samples, each tagged with its sample's position, and sorted by that."""
        if exact or not isinstance(self._index, _LazyIndex):
            return self._members(indices).reads
        rows, numbers = self.manifest.place(indices)
        lengths = self.manifest.sizes[rows] // self._index.counts[rows]
        guesses = Ranges.of(rows, numbers * lengths, lengths)
        if not len(known := self._known(rows)):
            return guesses
        true = self._members(indices[known]).reads
        reads = Ranges.join(guesses[np.delete(guesses.tags, known)], true.tagged(known[true.tags]))
        return reads[reads.tags.argsort(kind="stable")]

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        return _hulls(self._reads(indices, exact))

    def runs(self, first: Ints, last: Ints) -> Ranges:
        """A run is its whole shard where that must be scanned first, or has its samples scattered."""
        if not (self.is_lazy or self.is_scattered):
            return super().runs(first, last)
        rows = self.manifest.place(first)[0]
        runs = self.manifest.objects.whole(rows)
        if len(known := self._known(rows)):
            ends, places = np.unique(np.concatenate([first[known], last[known]]), return_inverse=True)
            found, (firsts, lasts) = self._members(ends), places.reshape(2, -1)
            spans, in_order = _hulls(found.reads), found.scattering[firsts] == IN_ORDER
            known, firsts, lasts = known[in_order], firsts[in_order], lasts[in_order]
            runs.offsets[known] = spans.offsets[firsts]
            runs.lengths[known] = spans.ends[lasts] - spans.offsets[firsts]
        return runs

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        if not (self.is_lazy or self.is_scattered):
            return super().locate(indices, run_ends, exact)
        reads = self._reads(indices, exact)
        located = Located(Wanted(self.manifest.table, reads), None if run_ends is None else self._runs(reads, run_ends))
        return self._inflated.locate(located) if self._inflated else [located]

    def _runs(self, reads: Ranges, run_ends: Ints) -> Ranges:
        """The run of each read. A few samples of a scattered shard do not justify fetching all of it.

        Their members of one kind often lie together, as when all images come before all labels. Then that stretch
        is the run of each, and otherwise each is fetched by itself.
        """
        assert self.manifest.starts is not None
        runs, (first, last) = self.runs(*run_ends)[reads.tags], run_ends[:, reads.tags]
        counts = self.manifest.starts[reads.rows + 1] - self.manifest.starts[reads.rows]
        at = np.flatnonzero((runs.offsets == 0) & (_WHOLE_SHARD_RUNS * (last - first + 1) < counts))
        if len(at := at[self._known(reads.rows[at])]):
            own, place = reads[at], at - reads.tags.searchsorted(reads.tags[at])
            starts = _nth(self._members(first[at]).reads, place).offsets
            ends = _nth(self._members(last[at]).reads, place).ends
            is_close = (starts <= own.offsets) & (own.ends <= ends) & (ends - starts <= _WHOLE_SHARD_RUNS * RUN_BYTES)
            runs.offsets[at] = np.where(is_close, starts, own.offsets)
            runs.lengths[at] = np.where(is_close, ends - starts, own.lengths)
        return runs

    def load(self, indices: Ints, read: Read) -> Columns:
        found = self._members(indices)
        index, members, reads = found.shard_index, found.members, found.reads
        starts = (starts_of(reads.lengths)[:-1] - reads.offsets)[found.read_numbers] + members[:, 1]
        lengths = members[:, 2]
        if self._header_bytes:
            starts, lengths = np.append(starts, starts - tar.BLOCK), np.append(lengths, 0 * lengths + tar.BLOCK)
        wanted = Wanted(self.manifest.table, Ranges.of(reads.rows, reads.offsets, reads.lengths))
        read(wanted, sink := Slices((starts, lengths)))
        keys, contents = list(index.keys) if self.is_lazy else index.keys.pick(indices), sink.result()
        if self._header_bytes:
            self._check_headers(contents[len(members) :], keys, found)
        columns: Columns = {"__key__": keys}
        fields = {field: [ABSENT] * len(indices) for field in np.unique(members[:, 0]).tolist()}
        for owner, field, value in zip(found.owners.tolist(), members[:, 0].tolist(), contents, strict=False):
            fields[field][owner] = value
        return columns | {index.fields[field]: values for field, values in fields.items()}

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        """Read only that member of each sample. The daemon still fetches the gaps that cost less than a request."""
        if self._header_bytes:
            return self.load(indices, read)
        found = self._members(indices)
        numbers = [number for number, field in enumerate(found.shard_index.fields) if field == name]
        if not len(chosen := np.flatnonzero(np.isin(found.members[:, 0], numbers))):
            return {}
        rows, values = found.reads.rows[found.read_numbers[chosen]], [ABSENT] * len(indices)
        read(Wanted(self.manifest.table, Ranges.of(rows, *found.members[chosen, 1:].T)), sink := Slices())
        for owner, value in zip(found.owners[chosen].tolist(), sink.result(), strict=True):
            values[owner] = value
        return {name: values}

    def _check_headers(self, headers: list[bytes], keys: list[str], found: _Members) -> None:
        """A link's data lies under its target's name, but shards with links were scanned, and need no check."""
        owners = found.owners.tolist()
        for at, (owner, (_, offset, size)) in enumerate(zip(owners, found.members.tolist(), strict=True)):
            if not tar.is_header_of(headers[at], keys[owner], size) and found.scattering[owner] != LINKED:
                url = self.manifest.objects.urls[int(found.reads.rows[found.read_numbers[at]])]
                raise DatasetError(
                    f"{url} has no member of {keys[owner]} with {size} bytes at byte {offset}, as its .idx file says: "
                    "run wds2idx again, or remove that file"
                )

    def keys(self, indices: Ints) -> list[str]:
        if isinstance(self._index, _LazyIndex):
            return list(self._index.gather(*self.manifest.place(indices)).keys)
        return self._index.keys.pick(indices)


class _LazyIndex(RecentShards[ShardIndex]):
    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest)
        self._scanner = Scanner(client, manifest.table)
        self._fields = _Fields(manifest.meta["options"])

    def _scanned_now(self, rows: list[int]) -> Generator[tuple[int, ShardIndex]]:
        with contextlib.closing(self._scanner.indexes(rows)) as scanned:
            for row, index in scanned:
                yield row, self._checked(row, index)

    def gather(self, rows: Ints, numbers: Ints) -> ShardIndex:
        """Return an index of just these samples."""
        shards = self.indexes(rows, self._scanned_now)
        places = zip(rows.tolist(), numbers.tolist(), strict=True)
        gathered = ShardIndex.of(shards[row].sample(number) for row, number in places)
        kinds = {row: index.scattering[0] for row, index in shards.items()}
        gathered.scattering[:] = [kinds[row] for row in rows.tolist()]
        return gathered

    def _checked(self, row: int, scanned: ShardIndex | str) -> ShardIndex:
        url, meta = self._manifest.objects.urls[row], self._manifest.meta
        index, problems = (None, [scanned]) if isinstance(scanned, str) else self._fields.applied(scanned, url)
        check_inflation(self._manifest, row, self._scanner.inflated.get(row, -1))
        if index is not None and problems:
            self._fields.check(problems[0])
        if index is None or problems:
            raise DatasetError(with_remedy(problems[0]))
        if len(index) != self.counts[row]:
            raise shard_counts.miscounted(url, len(index), self.counts[row], meta["counted_by"])
        return index
