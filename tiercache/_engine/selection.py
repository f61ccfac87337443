"""Which objects a command means, told from their URLs alone."""

import re
from collections.abc import Sequence

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Flags, ints
from tiercache._base.stores import spellings
from tiercache._base.strings import Strings
from tiercache._base.urls import shared_start, without_query
from tiercache._tiers.names import among

_CHUNK_ROWS = 1 << 14


def _usual(url: str) -> str:
    return spellings(without_query(url))[0]


class UrlSelection:
    """The objects that `ls` or `evict` was asked about, from a file that the client sends.

    Each of the file's `urls` means that object, and everything in that folder. Each of the `globs` in its metadata is
    a pattern's start and its regular expression, in the usual spelling. An object is meant however it was spelled.
    """

    def __init__(self, file: ArrayFile) -> None:
        self._urls = Strings.load(file.arrays, "urls")
        self._globs = [(start, re.compile(expression, re.DOTALL)) for start, expression in file.meta["globs"]]
        # Hashes, since a manifest may name millions of objects.
        self._hashes, ends = np.empty(len(self._urls), np.int64), [start for start, _ in self._globs]
        for first in range(0, len(self._urls), _CHUNK_ROWS):
            rows = np.arange(first, min(first + _CHUNK_ROWS, len(self._urls)))
            urls = [_usual(url) for url in self._urls.pick(rows)]
            self._hashes[rows] = [hash(url) for url in urls]
            ends += min(urls), max(urls)
        self._hashes.sort()
        self.start = shared_start(min(ends), max(ends))
        """What all the URLs that it matches start with."""

    def _is_named(self, urls: Sequence[str]) -> Flags:
        return among(ints([hash(url) for url in urls]), self._hashes)

    def _is_in_named_folder(self, folder: str) -> bool:
        ends = [slash.start() for slash in re.finditer("/", folder)]
        return bool(self._is_named([folder[: end + extra] for end in ends for extra in (0, 1)]).any())

    def matches(self, urls: Sequence[str]) -> Flags:
        forms = [spellings(without_query(url)) for url in urls]
        matched = self._matches([some[0] for some in forms])
        if narrowed := [at for at, some in enumerate(forms) if some[1:]]:
            matched[narrowed] |= self._matches([forms[at][1] for at in narrowed])
        return matched

    def _matches(self, urls: Sequence[str]) -> Flags:
        folders = [url[: url.rfind("/") + 1] for url in urls]
        is_inside = {folder: self._is_in_named_folder(folder) for folder in set(folders)}
        matched: Flags = self._is_named(urls) | np.array([is_inside[folder] for folder in folders], bool)
        for _, glob in self._globs:
            matched |= np.array([glob.fullmatch(url) is not None for url in urls], bool)
        return matched

    def may_match(self, prefix: str) -> bool:
        """Say whether it could mean an object of which only the start of the URL is known."""
        return any(
            self._is_in_named_folder(form)
            or any(start.startswith(form) or form.startswith(start) for start, _ in self._globs)
            or any(_usual(url).startswith(form) for url in self._urls)
            for form in spellings(prefix)
        )

    def touches(self, objects: ObjectTable) -> bool:
        """Say whether it means any object of a table that is sorted by URL."""
        ends = [objects.urls[row] for row in (0, len(objects) - 1) if len(objects)]
        rows = objects.under(self.start) if all(spellings(url) == [url] for url in ends) else range(len(objects))
        chunks = (np.arange(first, min(first + _CHUNK_ROWS, rows.stop)) for first in rows[::_CHUNK_ROWS])
        return any(self.matches(objects.urls.pick(chunk)).any() for chunk in chunks)
