"""What the formats with columns share: the option, choosing by it, and walking many files at once."""

import difflib
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.progress import progress
from tiercache._formats.base import Indexing
from tiercache.errors import ConfigError, DatasetError

T = TypeVar("T")
Span: TypeAlias = tuple[int, int]
"""An offset and a length."""
Walk: TypeAlias = Generator[list[Span], list[bytes], T]
"""Reads one file with no I/O of its own: it yields the spans that it needs next, and is sent their bytes."""

_FILES_AT_ONCE = 256
_NAMES_SHOWN = 40


class DamageError(Exception):
    """What is wrong with a file, and at which byte. Whoever knows the file adds its name."""


class OtherFormatError(DamageError):
    """The file does not even start like one of this format. If no file does, the format is wrong."""


class UnsupportedError(DamageError):
    """A sound file that is past a limit, or of a kind that is not read. Its remedy starts "To read it, "."""


def checked_columns(options: dict[str, Any]) -> dict[str, Any]:
    if "columns" not in options:
        return {}
    given = options["columns"]
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    names = list(given) if is_list else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'columns cannot be {given!r}: pass a list of names, like ["text", "label"]')
    return {"columns": sorted(names) if isinstance(given, set | frozenset) else list(dict.fromkeys(names))}


def listed(names: Collection[str]) -> str:
    return ", ".join(itertools.islice(names, _NAMES_SHOWN)) + (", ..." if len(names) > _NAMES_SHOWN else "")


def check_known(columns: Iterable[str], known: Collection[str], url: str) -> None:
    for name in columns:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}? It" if close else "it"
            raise ConfigError(f"{url} has no column {name!r}: {hint} has {listed(known)}")


def check_alike(types: Mapping[str, str], url: str, expected: Mapping[str, str], other_url: str) -> None:
    """Raise `DatasetError` unless two files have the same columns, of the same types, in any order."""
    for name in [*expected, *types]:
        if types.get(name) != expected.get(name):
            raise DatasetError(
                f"the schemas disagree: the column {name!r} is {types.get(name, 'missing')} in {url}, but "
                f"{expected.get(name, 'missing')} in {other_url}. Choose the columns that they share with columns=, "
                "or open the files as separate datasets"
            )


def check_format(format: str, failures: Mapping[str, object]) -> None:
    """Raise if all of these results, by URL, say that the file is in another format."""
    if failures and all(isinstance(failure, OtherFormatError) for failure in failures.values()):
        url, failure = next(iter(failures.items()))
        others = ", and neither are the files after it" if len(failures) > 1 else ""
        raise DatasetError(f"{url} is not in the {format} format{others}: {failure}. Check format= and the URL")


def walked(
    job: Indexing, format: str, objects: ObjectTable, walk: Callable[[ObjectInfo], Walk[T]]
) -> Iterator[tuple[int, T]]:
    """Each sound object's row and result, in order. Many walks go in step, so that their reads are parallel."""
    with progress("reading metadata", len(objects), " files") as bar:
        for first in range(0, len(objects), _FILES_AT_ONCE):
            infos = {row: objects[row] for row in range(first, min(first + _FILES_AT_ONCE, len(objects)))}
            results = sorted(_in_step(job, infos, walk).items())
            if not first:
                check_format(format, {infos[row].url: result for row, result in results if infos[row].size})
            for row, result in results:
                if isinstance(result, DamageError):
                    job.damaged(f"cannot read {infos[row].url}: {result}")
                else:
                    yield row, result
            bar.update(len(infos))


def _in_step(
    job: Indexing, infos: dict[int, ObjectInfo], walk: Callable[[ObjectInfo], Walk[T]]
) -> dict[int, T | DamageError]:
    walks = {row: walk(info) for row, info in infos.items()}
    answers: dict[int, Any] = dict.fromkeys(walks)
    results: dict[int, T | DamageError] = {}
    while answers:
        asked = {}
        for row, answer in answers.items():
            try:
                asked[row] = walks[row].send(answer)
            except StopIteration as end:
                results[row] = end.value
            except DamageError as error:
                results[row] = error
        parts = iter(job.read([(infos[row], *span) for row, spans in asked.items() for span in spans], exact=True))
        answers = {row: list(itertools.islice(parts, len(spans))) for row, spans in asked.items()}
    return results


def joined(spans: Iterable[Span], gap_bytes: int = 0) -> list[Span]:
    """The spans in order, without empty ones, and as one wherever they overlap or lie within a gap."""
    merged: list[Span] = []
    for offset, length in sorted(span for span in spans if span[1]):
        if merged and offset <= sum(merged[-1]) + gap_bytes:
            start, held = merged[-1]
            merged[-1] = start, max(held, offset + length - start)
        else:
            merged.append((offset, length))
    return merged
