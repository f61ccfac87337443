"""Reading the indexes of many video files, and counting the clips in stretches of them."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base import signatures
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.progress import progress
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._base.units import GIB
from tiercache._formats.base import Indexing
from tiercache._formats.manifest import Index, digest
from tiercache._formats.video import containers, mp4
from tiercache._formats.video.clips import RANDOM, Clips, Sampling
from tiercache._formats.video.tracks import Movie, VideoError

_FILES_AT_ONCE = 512
_MAX_WHOLE_BYTES = GIB


class Segment(NamedTuple):
    """A stretch of the file at `row`, in seconds. `name` is for messages, where the file's URL does not say enough."""

    row: int
    start: float = 0.0
    end: float = math.inf
    name: str = ""


def _search(size_bytes: int) -> Generator[tuple[int, int], bytes, Movie]:
    if movie := (yield from mp4.search(size_bytes)):
        return movie
    if size_bytes > _MAX_WHOLE_BYTES:
        raise VideoError(
            "it would have to be read whole, and is over the limit of 1 GiB for that. "
            "To read it, copy its tracks into a plain MP4 file, as `ffmpeg -i FILE -c copy FILE.mp4` does"
        )
    return containers.movie_in((yield 0, size_bytes))


def _movies(job: Indexing, infos: Sequence[ObjectInfo]) -> list[Movie | str]:
    """Return each file's index, or what is wrong with it. The files' reads are made together, in rounds."""
    searches, results = [_search(info.size) for info in infos], dict[int, Movie | str]()
    asked = {number: next(search) for number, search in enumerate(searches)}
    while asked:
        now, asked = asked, {}
        for number, data in zip(now, job.read_in_turns([(infos[at], *now[at]) for at in now]), strict=True):
            try:
                asked[number] = searches[number].send(data)
            except StopIteration as end:
                results[number] = end.value
            except VideoError as error:
                results[number] = f"cannot read the video {infos[number].url}: {error}"
    return [results[number] for number in range(len(infos))]


def _each_movie(job: Indexing, objects: ObjectTable) -> Iterator[Movie | str]:
    with progress("indexing", len(objects), " files") as bar:
        for first in range(0, len(objects), _FILES_AT_ONCE):
            infos = [objects[row] for row in range(first, min(first + _FILES_AT_ONCE, len(objects)))]
            yield from _movies(job, infos)
            bar.update(len(infos))


def _loss(clips: Clips, sampling: Sampling) -> str | None:
    """Say why a segment has no clips, or fewer than its length would give."""
    if clips.repeating and not (sampling.stride == RANDOM and len(clips.starts)):
        return f"is slower than fps={sampling.fps:g}, so {clips.repeating} clips that would repeat a frame are left out"
    if not len(clips.starts):
        at = f" at fps={sampling.fps:g}" if sampling.fps else ""
        return f"is too short: it has {len(clips.grid)} frames{at}, and a clip spans {clips.places[-1] + 1}"
    return None


def _read_bytes(movie: Movie, clips: Clips, size_bytes: int, is_random: bool) -> int:
    """Return about how much of a file an epoch reads for a segment."""
    if not movie.head:
        return size_bytes
    frames = clips.frames_of(len(clips.starts) // 2)
    first, end = movie.video.extent(movie.video.needed_for(frames if is_random else clips.grid[[0, -1]]))
    return end - first if is_random else min(end - first, len(clips.starts) * 2 * _read_bytes(movie, clips, 0, True))


def indexed(job: Indexing, objects: ObjectTable, segments: Sequence[Segment]) -> tuple[Index, Ints]:
    """Return the index of these segments' clips, and the numbers of the segments that have any."""
    sampling = Sampling.checked(job.options)
    by_row: list[list[int]] = [[] for _ in range(len(objects))]
    for number, segment in enumerate(segments):
        by_row[segment.row].append(number)
    counts, rows = np.zeros((2, len(segments)), np.int64)
    used, packed, meta = list[int](), list[bytes](), {"epoch_bytes": 0, "whole_bytes": 0}
    for row, movie in enumerate(_each_movie(job, objects)):
        if isinstance(movie, str):
            job.damaged(movie)
            continue
        info, read_bytes = objects[row], 0
        for number in by_row[row]:
            _, start, end, name = segments[number]
            clips = sampling.clips(movie.video.seconds, start, end)
            if loss := _loss(clips, sampling):
                job.skipped.append(signatures.hidden(f"{name and f'{name} of '}{info.url} {loss}"))
            if len(clips.starts):
                counts[number], rows[number] = 1 if sampling.stride == RANDOM else len(clips.starts), len(used)
                read_bytes += _read_bytes(movie, clips, info.size, sampling.stride == RANDOM)
        if counts[by_row[row]].any():
            used.append(row)
            packed.append(movie.packed())
            meta["epoch_bytes"] += min(read_bytes, info.size)
            meta["whole_bytes"] = max(meta["whole_bytes"], 0 if movie.head else info.size)
    kept = np.flatnonzero(counts)
    arrays: dict[str, NDArray[Any]] = {
        "movies": np.frombuffer(b"".join(packed), np.uint8),
        "movie_starts": starts_of(ints(list(map(len, packed)))),
        "segment_rows": rows[kept],
        "segment_starts": starts_of(counts[kept]),
        "segment_seconds": np.array([segment[1:3] for segment in segments], np.float64).reshape(-1, 2)[kept],
    }
    index = Index(objects.take(ints(used)), None, arrays, meta, digest(vars(sampling)))
    return index, kept
