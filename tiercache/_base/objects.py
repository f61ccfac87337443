"""Objects as a store describes them, singly and in tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints, ints
from tiercache._base.strings import Strings
from tiercache._base.urls import split_url


class ObjectInfo(NamedTuple):
    """One version of an object. `version` is opaque: an ETag, a generation, or the like."""

    url: str
    size: int
    version: str
    storage_class: str = "STANDARD"

    @property
    def key(self) -> str:
        """The object's name in its bucket."""
        return split_url(self.url)[1]


def digests_of(names: Sequence[str]) -> NDArray[np.uint64]:
    """A 128-bit digest for each name, as two columns."""
    raw = b"".join([xxhash.xxh3_128_digest(name.encode("utf-8", "surrogateescape")) for name in names])
    return np.frombuffer(raw, "<u8").reshape(-1, 2)


@dataclass(frozen=True)
class ObjectTable:
    """Objects as columns. `digests` name each version, but not the endpoint that holds it."""

    urls: Strings
    versions: Strings
    classes: Strings
    sizes: Ints
    digests: NDArray[np.uint64]

    @classmethod
    def of(cls, objects: Sequence[ObjectInfo]) -> "ObjectTable":
        return cls(
            Strings.of([info.url for info in objects]),
            Strings.of([info.version for info in objects]),
            Strings.of(["" if info.storage_class == "STANDARD" else info.storage_class for info in objects]),
            ints([info.size for info in objects]),
            digests_of([f"{info.size} {len(info.version)} {info.version} {info.url}" for info in objects]),
        )

    @classmethod
    def join(cls, tables: Sequence["ObjectTable"]) -> "ObjectTable":
        if len(tables) < 2:
            return tables[0] if tables else cls.of([])
        return cls(
            Strings.join([table.urls for table in tables]),
            Strings.join([table.versions for table in tables]),
            Strings.join([table.classes for table in tables]),
            np.concatenate([table.sizes for table in tables]),
            np.concatenate([table.digests for table in tables]),
        )

    @classmethod
    def load(cls, arrays: Arrays) -> "ObjectTable":
        urls, versions, classes = (Strings.load(arrays, name) for name in ("urls", "versions", "classes"))
        return cls(urls, versions, classes, arrays["sizes"], arrays["digests"])

    def store(self) -> dict[str, NDArray[Any]]:
        return {
            **self.urls.store("urls"),
            **self.versions.store("versions"),
            **self.classes.store("classes"),
            "sizes": self.sizes,
            "digests": self.digests,
        }

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int) -> ObjectInfo:
        storage_class = self.classes[row] or "STANDARD"
        return ObjectInfo(self.urls[row], int(self.sizes[row]), self.versions[row], storage_class)

    def rows(self) -> list[ObjectInfo]:
        classes = (name or "STANDARD" for name in self.classes)
        return list(map(ObjectInfo, self.urls, self.sizes.tolist(), self.versions, classes))

    def take(self, rows: Ints) -> "ObjectTable":
        if len(rows) == len(self) and (np.diff(rows) == 1).all():
            return self
        strings = (self.urls.take(rows), self.versions.take(rows), self.classes.take(rows))
        return ObjectTable(*strings, self.sizes[rows], self.digests[rows])

    def sorted(self) -> "ObjectTable":
        """In order of URL, with each URL once."""
        rows = {url: row for row, url in enumerate(self.urls)}
        return self.take(ints([rows[url] for url in sorted(rows)]))

    def find(self, url: str) -> ObjectInfo | None:
        """The object with this URL, in a table sorted by URL."""
        row = self.urls.search(url)
        return self[row] if row < len(self) and self.urls[row] == url else None

    def under(self, prefix: str) -> range:
        """The rows whose URLs start with `prefix`, in a table sorted by URL."""
        return range(self.urls.search(prefix), self.urls.search(prefix + "\U0010ffff"))

    def roots(self) -> list[tuple[str, int]]:
        """Each bucket with its first row, in a table sorted by URL."""
        found, row = [], 0
        while row < len(self):
            root = split_url(self.urls[row])[0]
            found.append((root, row))
            row = max(row + 1, self.under(root + "/").stop)
        return found
