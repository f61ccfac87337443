"""What a read asks for: ranges of objects, and the checks of what users pass for them."""

import contextlib
import itertools
import operator
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ranges
from tiercache._base.urls import as_url, dataset_name, is_url
from tiercache._cost.usage import Counting
from tiercache.errors import ConfigError

_FAR = 1 << 62
# What `Path` makes of a URL.
_SQUASHED_URL = re.compile(r"[a-z][a-z0-9]+:/")

Location = str | os.PathLike[str]
Read = tuple[Location, int, int | None]

_numbers = itertools.count(1)


@dataclass(eq=False)
class Table:
    """A file with a table of objects, and the dataset that its reads are charged to."""

    file: ArrayFile
    dataset: str
    size_bytes: int
    number: int = field(default_factory=_numbers.__next__)

    @classmethod
    def of(cls, objects: ObjectTable, file: ArrayFile | None = None) -> "Table":
        """Return the table of these objects. `file` is one that already holds them, such as their manifest."""
        file = file or ArrayFile.build({}, objects.store())
        return cls(file, dataset_name(objects.urls[0], objects.urls[len(objects) - 1]), int(objects.sizes.sum()))

    @cached_property
    def objects(self) -> ObjectTable:
        return ObjectTable.load(self.file.arrays)


@dataclass(slots=True)
class Wanted:
    """Ranges, and what their rows number: a table, exact versions, or URLs.

    For a read that `is_exact`, no neighbouring bytes are fetched.
    """

    of: Table | Sequence[ObjectInfo] | Sequence[str]
    ranges: Ranges
    is_exact: bool = False
    counting: Counting = Counting.SERVED


def checked_url(url: object) -> str:
    """Return a URL as it is, or a path as a URL. A relative string that names no file is taken for a typo."""
    if isinstance(url, str):
        if is_url(url):
            return url
        if url.startswith(("/", "~/", "./", "../")) or os.path.exists(url):
            return as_url(url)
    elif isinstance(url, os.PathLike) and not _SQUASHED_URL.match(path := os.fsdecode(url)):
        return as_url(os.path.join(path, "") if os.path.isdir(path) else path)
    elif isinstance(url, ObjectInfo):
        raise ConfigError(f"{url!r} is not an object URL: pass its `url`")
    raise ConfigError(f"{url!r} is not an object URL or a path that exists: write it like s3://bucket/key")


def _count(value: Any, what: str, url: Location) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(value) >= 0:
            return min(operator.index(value), _FAR)
    raise ConfigError(f"the {what} in {url} cannot be {value!r}: it must be a whole number, and not negative")


def wanted_of(reads: Iterable[Read]) -> Wanted:
    """Check a user's `(url, offset, length)` triples."""
    rows: dict[str, int] = {}
    table = []
    for read in reads:
        if isinstance(read, str) or not hasattr(read, "__len__") or len(read) != 3:
            raise ConfigError(f"{read!r} is not a read: write (url, offset, length), with None for all the rest")
        url, offset, length = read
        row = rows.setdefault(checked_url(url), len(rows))
        table.append((row, _count(offset, "offset", url), -1 if length is None else _count(length, "length", url)))
    return Wanted(list(rows), Ranges.of(*np.array(table, np.int64).reshape(-1, 3).T))
