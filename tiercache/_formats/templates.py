"""Templates such as `images/{id}.jpg`, which make a URL from a sample's values. No I/O.

A table may come from anywhere. So where it lies in a store, no URL may lead to this machine's disk, whether the
template or a value points there.
"""

import itertools
import posixpath
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tiercache._base import signatures
from tiercache._base.columns import ABSENT
from tiercache._base.stores import FSSPEC, store_of
from tiercache._base.urls import folder_of, is_url, split_url
from tiercache.errors import ConfigError

STEM = "stem"
KEY = "__key__"

_LOCAL_SCHEMES = ("file", "local")
_DOT_SEGMENT = re.compile(r"/\.\.?(?:/|$)")
_FOR_INTEGERS = re.compile(r"0[0-9]+|.*d")
_EXACT_IN_FLOAT = 1 << 53
_EXAMPLE = '{"image": "images/{id}.jpg"}'


class BadValueError(Exception):
    """A row's values make no URL that may be read. `position` says which row, and the message calls it "it"."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def stem_of(key: str) -> str:
    return posixpath.splitext(key)[0]


def _scheme(url: str) -> str:
    return url.partition("://")[0] if is_url(url) else ""


def _without_dot_segments(url: str) -> str:
    root, key = split_url(url)
    kept: list[str] = []
    for segment in key.split("/"):
        if segment == ".." and not kept:
            raise ValueError(f"{url} climbs out of {root}/")
        if segment == "..":
            kept.pop()
        elif segment != ".":
            kept.append(segment)
    return "/".join([root, *kept])


def _text(value: Any, spec: str) -> str | None:
    """Return a value as it stands in a URL, or None for an empty one."""
    if isinstance(value, bytes):
        value = value.decode().strip()
    if isinstance(value, list | tuple | dict) or hasattr(value, "shape"):
        raise ValueError(f"a {type(value).__name__} cannot be part of a file's name")
    if value is None or value is ABSENT or value == "" or value != value:
        return None
    if _FOR_INTEGERS.fullmatch(spec):  # Python would pad "012" on its right, and refuse 12.0
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_FLOAT
        value = int(value) if is_whole or isinstance(value, str) else value
    return format(value, spec)


class Template:
    """One entry of `files=`. `names` are the columns that it takes, and `formatted` those with a format spec."""

    def __init__(self, field: str, text: str) -> None:
        self.field, self.text = field, text
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise self.refusal(f"is not valid ({error}): write a brace that is part of the name twice") from None
        self.names = list(dict.fromkeys(name for _, name, _, _ in self._parts if name is not None))
        self.formatted = {name for _, name, spec, _ in self._parts if spec}
        if not self.names or "" in self.names:
            raise self.refusal(f"names no column: put a column's name, or stem, in braces, as in {_EXAMPLE}")
        if any(conversion for *_, conversion in self._parts):
            raise self.refusal("has a conversion with !: write {name}, or {name:06d} for a format")

    def refusal(self, problem: str) -> ConfigError:
        return ConfigError(signatures.hidden(f"the template {self.text!r} of {self.field!r} {problem}"))

    def check_store(self, folder: str) -> None:
        """Raise if the template itself leads from a table in this folder of a store to the local disk."""
        start = self._parts[0][0]
        if _scheme(folder) != "file" and (start.startswith(("/", "~/")) or _scheme(start) in _LOCAL_SCHEMES):
            raise self.refusal(
                f"leaves the store of {folder} for the local disk: write a path below that folder, or a URL of a store"
            )

    def folder_from(self, folder: str) -> str:
        """Return the folder that the template starts in, for a table in this one. Values may lead elsewhere."""
        start = folder_of(self._parts[0][0])
        return self._url(folder, start) if start else folder

    def urls(self, values: Mapping[str, Sequence[Any]], folders: Sequence[str]) -> list[str]:
        """Return each row's URL, or "" where one of its values is empty. Paths are relative to the row's folder."""
        pieces: list[Any] = []
        gaps: set[int] = set()
        for literal, name, spec, _ in self._parts:
            pieces.append(itertools.repeat(literal, len(folders)))
            if name is not None:
                pieces.append(self._texts(name, values[name], spec or "", gaps))
        paths = list(map("".join, zip(*pieces, strict=True)))
        start, together = self._parts[0][0], "\n/" + "\n/".join(paths)
        # Nearly always, all the paths are of one plain kind, which a few searches of the whole block show.
        if not gaps and not any(mark in together for mark in ("/.", "?", "\0", "\n//", "\n/~")):
            if is_url(start) and "/" in start.partition("://")[2]:
                return paths
            if "://" not in together:
                return list(map(str.__add__, folders, paths))
        urls = []
        for position, (folder, path) in enumerate(zip(folders, paths, strict=True)):
            try:
                urls.append("" if position in gaps else self._url(folder, path))
            except ValueError as error:
                raise BadValueError(position, signatures.hidden(str(error))) from None
        return urls

    def _texts(self, name: str, values: Sequence[Any], spec: str, gaps: set[int]) -> Sequence[str]:
        kinds = set(map(type, values))
        if not spec and kinds == {str} and all(values):
            return values
        if not spec and kinds == {int}:
            return list(map(str, values))
        texts = []
        for position, value in enumerate(values):
            try:
                text = _text(value, spec)
            except (ValueError, TypeError) as error:
                raise BadValueError(position, f"its {name} is {str(value)[:80]!r} ({error})") from None
            if text is None:
                gaps.add(position)
            texts.append(text or "")
        return texts

    def _url(self, folder: str, path: str) -> str:
        start, is_local = self._parts[0][0], _scheme(folder) == "file"
        if "\0" in path:
            raise ValueError(f"{path!r} has a NUL character")
        if is_url(path):
            # An fsspec filesystem may be the local disk under another name, so only the user can choose one.
            is_chosen = _scheme(path) in (_scheme(folder), _scheme(start))
            if not (is_local or is_chosen) and (_scheme(path) == "file" or store_of(path) is FSSPEC):
                raise ValueError(f"{path} leaves the table's store for the local disk, or for what may be that")
            if signatures.hidden(path) != path:
                raise ValueError(f"{path} is signed, and a manifest holds no secrets")
            if not start:  # a table's own URLs are literal
                return path
        elif not path.startswith(("/", "~/")):
            path = folder + path
        elif is_local:
            path = "file://" + posixpath.expanduser(path)
        else:
            raise ValueError(f"{path} leaves the table's store for the local disk")
        return _without_dot_segments(path) if _DOT_SEGMENT.search(path) else path


def checked_templates(files: object) -> dict[str, str]:
    """Check a user's `files=`."""
    texts = [*files, *files.values()] if isinstance(files, Mapping) else [None]
    if not isinstance(files, Mapping) or not all(isinstance(text, str) and text for text in texts) or KEY in files:
        raise ConfigError(f"files cannot be {files!r}: map each new field to a template, like {_EXAMPLE}")
    return {field: Template(field, text).text for field, text in files.items()}
