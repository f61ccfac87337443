"""The clips of the videos that a table names. Each has its row's values, and lies between its `start` and `end`.

The manifest is the video format's, with a segment for each row that has clips, and it holds the manifest of the rows.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.columns import ABSENT, Columns
from tiercache._base.ranges import Ints
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets import fields
from tiercache._datasets.attached import Attached
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.stored import Reopener, Stored
from tiercache._formats import manifest
from tiercache._formats.base import Indexing
from tiercache._formats.located import Located, Read
from tiercache._formats.templates import KEY
from tiercache._formats.video.format import VideoFormat
from tiercache._formats.video.indexing import Segment, indexed
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError, DatasetError

FIELD = "video"


def _attached(rows: Dataset) -> tuple[Attached, Ints, str]:
    """Return the dataset that has the files, the index there of each row, and the field with the videos."""
    data, indices = (rows.base, rows.indices) if isinstance(rows, Selection) else (rows, np.arange(len(rows)))
    names = list(data.file_rows) if isinstance(data, Attached) else []
    if not isinstance(data, Attached) or not (FIELD in names or len(names) == 1):
        raise ConfigError('the table does not say which files are its videos: pass files={"video": "videos/{id}.mp4"}')
    return data, indices, FIELD if FIELD in names else names[0]


def _seconds(value: Any, default: float) -> float:
    """Read a cell as seconds. It may be empty, a duration, or written as on a clock, like 1:02:03.5."""
    if value is None or value is ABSENT or value != value or (isinstance(value, str) and not value.strip()):
        return default
    if isinstance(value, str) and re.fullmatch(r"\s*(\d+:)?\d+:\d\d(\.\d+)?\s*", value):
        return sum(float(part) * 60.0**place for place, part in enumerate(reversed(value.split(":"))))
    try:
        return float(value.total_seconds() if hasattr(value, "total_seconds") else value)
    except (TypeError, ValueError):
        return math.nan


def _column(rows: Dataset, name: str) -> list[Any]:
    """Return a column's values, with None for rows that lack it."""
    values: list[Any] = []
    for indices, read in fields.blocks(rows):
        column = rows.load_field(name, indices, read).get(name)
        values += [None] * len(indices) if column is None else list(column)
    return values


def clips_manifest(rows: Dataset, options: dict[str, Any], skips: bool) -> tuple[str, ArrayFile]:
    """Return the manifest of a `TableClips`, and its name in the node's metadata store."""
    (attached, indices, field), options = _attached(rows), VideoFormat.checked_options(options)

    def make() -> ArrayFile:
        used, file_rows = np.unique(attached.file_rows[field][indices], return_inverse=True)
        objects, root = attached.manifest.objects.take(used), attached.manifest.root
        job = Indexing(rows.cache, FoundObjects(repr(rows), objects, root, [], set(), {}), options, skips)
        segments, numbers = [], []
        for number, (row, *cells) in enumerate(
            zip(file_rows, _column(rows, "start"), _column(rows, "end"), strict=True)
        ):
            start, end = _seconds(cells[0], 0.0), _seconds(cells[1], math.inf)
            if 0 <= start < end:
                segments.append(Segment(int(row), start, end, f"row {number}, counting from 0,"))
                numbers.append(number)
            else:
                job.damaged(
                    f"row {number}, counting from 0 ({rows.keys[number]}), has start={cells[0]} and end={cells[1]}: "
                    "they must be seconds from 0 on, with the start before the end"
                )
        index, kept = indexed(job, objects, segments)
        if not len(kept):
            raise DatasetError(f"{rows!r} has no clips: all were left out, first: {job.skipped[0]}")
        index.arrays |= {"rows": np.take(numbers, kept), "part0": np.frombuffer(rows.to_file().data, np.uint8)}
        places = (index.arrays[name] for name in ("rows", "segment_starts", "segment_seconds"))
        index.identity, index.skipped = manifest.digest(index.identity, rows.fingerprint, *places), job.skipped
        index.meta["parts"] = 1
        return index.to_file(VideoFormat.name, options, root, kind="clips")

    return rows.kept(["clips", options, skips], make)


class TableClips(Stored):
    """The clips of each of `rows`, which is a table with attached files or a selection of one."""

    format: VideoFormat

    def __init__(self, cache: Cache, file: ArrayFile, reopener: Reopener, rows: Dataset) -> None:
        super().__init__(cache, file, reopener)
        self._attached, indices, self._field = _attached(rows)
        self._rows, self._others = indices[file.arrays["rows"]], self._attached.without(self._field)

    def __len__(self) -> int:
        return int(self.format.segment_starts[-1])

    def parts(self) -> list[Dataset]:
        return [self._attached]

    def stored_parts(self) -> Iterator[Dataset]:
        yield self
        yield from self._attached.stored_parts() if self.reads_rows else ()

    @property
    def reads_rows(self) -> bool:
        """Whether a clip needs other bytes than its video's."""
        return self._others.reads_base or bool(self._others.file_rows)

    @property
    def skipped(self) -> list[str]:
        return [*self._attached.skipped, *super().skipped]

    def layout(self, whole_objects: bool) -> Layout:
        return Layout.of_singles(len(self), self.format.layout(False).size_bytes)

    def shards(self) -> None:
        """Clips follow the rows, and not the files, so a state cannot be carried over to more of them."""

    def _rows_of(self, indices: Ints) -> Ints:
        rows: Ints = self._rows[self.format.place(indices)[0]]
        return rows

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        others = self._others.locate(self._rows_of(indices), None, exact) if self.reads_rows else []
        return [*self.format.locate(indices, None, exact), *(part for part in others if len(part.wanted.ranges))]

    def load(self, indices: Ints, read: Read) -> Columns:
        clips, own = self.format.load(indices, read), self._others.load(self._rows_of(indices), read)
        clips[self._field] = clips.pop(FIELD)
        return own | {KEY: self.keys_at(indices)} | clips

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        if name in (self._field, KEY):
            return {KEY: self.keys_at(indices)} if name == KEY else self.load(indices, read)
        if name == "start_seconds":
            return self.format.load_field(name, indices, read)
        return self._others.load_field(name, self._rows_of(indices), read)

    def keys_at(self, indices: Ints) -> list[str]:
        keys, numbers = self._attached.keys_at(self._rows_of(indices)), self.format.place(indices)[1].tolist()
        return [f"{key}:{number}" for key, number in zip(keys, numbers, strict=True)]
