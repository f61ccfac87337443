"""The video format. A sample is a clip, and its range runs from a keyframe to the last packet that it needs."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.units import KIB
from tiercache._base.urls import without_query
from tiercache._client.client import Client
from tiercache._client.sinks import Slices
from tiercache._client.wanted import Wanted
from tiercache._formats import files, registry
from tiercache._formats.base import Format, Indexing
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.video.clips import RANDOM, Clip, Clips, Sampling, slicer
from tiercache._formats.video.indexing import Segment, indexed
from tiercache._formats.video.tracks import Movie
from tiercache._order import seeding
from tiercache._order.hashing import hash_of
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError

_UNPACKED_FILES = 32
# Sound that lies further than this from a clip's pictures is a range of its own.
_SOUND_GAP_BYTES = 128 * KIB


class _Chosen(NamedTuple):
    """Some frames of the file at `row`, and the first and end byte of each range that they need."""

    row: int
    movie: Movie
    frames: Ints
    extents: list[tuple[int, int]]


def _refuse_other_format(url: str) -> None:
    """Tell how to read the videos of a table or an archive, which would otherwise be called a damaged video."""
    if registry.by_name(url) in ("jsonl", "parquet") or registry.is_named_like("csv", url):
        raise ConfigError(f'{url} is a table: if it names videos, pass files={{"video": "videos/{{id}}.mp4"}}')
    if registry.by_name(url) in ("webdataset", "zip"):
        raise ConfigError(f"{url} is an archive: open it in its own format, and give frames and step to decoders.Video")


def _ranges(chosen: list[_Chosen]) -> Ranges:
    table = [(one.row, first, end - first, at) for at, one in enumerate(chosen) for first, end in one.extents]
    return Ranges(*np.ascontiguousarray(ints(table).reshape(-1, 4).T))


class VideoFormat(Format):
    """Clips are numbered through segments, which are whole files, or the stretches that a table's rows name."""

    name = "video"
    overlaps = True

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self.sampling = Sampling.checked(manifest.meta["options"])
        self.is_seeded = self.sampling.stride == RANDOM
        self.loaded_bytes = manifest.meta["whole_bytes"]
        self.segment_starts: Ints = manifest.arrays["segment_starts"]
        self._clips_in = functools.lru_cache(_UNPACKED_FILES)(self._unpacked)

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        classes = {name: value for name, value in options.items() if name == "classes"}
        return vars(Sampling.checked(options)) | files.ImageFolderFormat.checked_options(classes)

    @classmethod
    def index(cls, job: Indexing) -> Index:
        objects = registry.objects_of(job.found, cls.name)
        if len(objects):
            _refuse_other_format(without_query(objects.urls[0]))
        classed = files.classed_if_all_are(job, objects)
        index, kept = indexed(job, objects, list(map(Segment, range(len(objects)))))
        index = replace(index, counts=np.diff(index.arrays["segment_starts"]))
        if classed:
            index.arrays["labels"], index.identity = classed.arrays["labels"][kept], [index.identity, classed.identity]
            index.meta |= classed.meta
        return index

    def place(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return each clip's segment, and its number within that."""
        segments = self.segment_starts.searchsorted(indices, "right") - 1
        return segments, indices - self.segment_starts[segments]

    def _unpacked(self, segment: int) -> tuple[int, Movie, Clips]:
        arrays = self.manifest.arrays
        row = int(arrays["segment_rows"][segment])
        movie = Movie.unpacked(arrays["movies"][slice(*arrays["movie_starts"][row : row + 2])].data)
        return row, movie, self.sampling.clips(movie.video.seconds, *arrays["segment_seconds"][segment])

    def _with_extents(self, row: int, movie: Movie, frames: Ints) -> _Chosen:
        if not movie.head:
            return _Chosen(row, movie, frames, [(0, int(self.manifest.objects.sizes[row]))])
        extents = [movie.video.extent(movie.video.needed_for(frames))]
        if movie.sound and (heard := movie.heard_with(frames)):
            (first, end), (second, other_end) = extents = sorted([*extents, movie.sound.extent(heard)])
            extents = [(first, max(end, other_end))] if second - end <= _SOUND_GAP_BYTES else extents
        return _Chosen(row, movie, frames, extents)

    def _chosen(self, indices: Ints) -> list[_Chosen]:
        segments, numbers = self.place(indices)
        draws = hash_of(seeding.seeds_of(indices), 12) if self.is_seeded else numbers
        chosen = []
        for segment, draw in zip(segments.tolist(), draws.tolist(), strict=True):
            row, movie, clips = self._clips_in(segment)
            chosen.append(self._with_extents(row, movie, clips.frames_of(draw % len(clips.starts))))
        return chosen

    def _whole(self, segment: int) -> _Chosen:
        """Return a choice with the ranges of all of a segment's clips."""
        row, movie, clips = self._clips_in(segment)
        first, last = (self._with_extents(row, movie, clips.frames_of(number)) for number in (0, -1))
        starts, ends = zip(*first.extents, *last.extents, strict=True)
        between = self._with_extents(row, movie, clips.grid[clips.starts[0] : clips.starts[-1] + clips.places[-1] + 1])
        if len(between.extents) == 1:
            return between._replace(extents=[(min(*starts, between.extents[0][0]), max(*ends, between.extents[0][1]))])
        return between._replace(extents=[*between.extents, *first.extents, *last.extents])

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        if self.is_seeded and seeding.is_any():
            chosen = list(map(self._whole, self.place(indices)[0].tolist()))
        else:
            chosen = self._chosen(indices)
        return [Located(Wanted(self.manifest.table, _ranges(chosen), is_exact=True))]

    def layout(self, whole_objects: bool) -> Layout:
        """Each clip is a run: its neighbours' bytes would cost more than their own requests."""
        counts = np.diff(self.segment_starts)
        return Layout(counts, counts, self.manifest.meta["epoch_bytes"])

    def stored_ranges(self) -> Ranges:
        if self.manifest.starts is not None:
            return self.manifest.objects.whole()
        return Ranges.join(*(_ranges([self._whole(one)]) for one in range(len(self.segment_starts) - 1))).coalesced()

    def _facts(self, indices: Ints, chosen: list[_Chosen]) -> Columns:
        columns: Columns = {"start_seconds": np.array([one.movie.video.seconds[one.frames[0]] for one in chosen])}
        return columns | self._labels(indices)

    def _labels(self, indices: Ints) -> Columns:
        labels = self.manifest.arrays.get("labels")
        return {} if labels is None else {"label": ints(labels[self.place(indices)[0]])}

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        if name == "video":
            return self.load(indices, read)
        return self._facts(indices, self._chosen(indices)) if name == "start_seconds" else self._labels(indices)

    def load(self, indices: Ints, read: Read) -> Columns:
        chosen, step = self._chosen(indices), 0 if self.sampling.fps else self.sampling.step
        ranges = _ranges(chosen)
        read(Wanted(self.manifest.table, ranges.tagged(np.arange(len(ranges))), is_exact=True), sink := Slices())
        contents, clips = iter(sink.result()), []
        for _, movie, frames, extents in chosen:
            parts = [(first, next(contents)) for first, _ in extents]
            clip = (
                Clip.of(movie, frames, step, slicer(parts)) if movie.head else Clip(frames.tolist(), step, parts[0][1])
            )
            clips.append(clip.to_bytes())
        keys: Columns = {} if self.manifest.starts is None else {"__key__": self.keys(indices)}
        return keys | {"video": clips} | self._facts(indices, chosen)
