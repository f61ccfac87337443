"""A manifest: the exact objects of a dataset, and where its samples lie in them.

It is an array file. Its arrays are a table of objects; `starts`, the first sample of each object,
unless each object is one sample; `inflated`, if some objects are compressed whole; and the format's own.
docs/datasets.md lists its metadata.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tiercache._base import signatures
from tiercache._base.arrayfile import LARGE_BYTES, ArrayFile, Arrays, decode, sealed_memfd
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, starts_of
from tiercache._client.wanted import Table
from tiercache.errors import DatasetError

VERSION = 1
_INNER = "inside another"


def digest(*parts: object) -> str:
    """A name for arrays and JSON values."""
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
        state.update(b"\0")
    return state.hexdigest()


def check_version(file: ArrayFile, name: str) -> None:
    if file.meta.get("version") != VERSION:
        raise DatasetError(
            f"the manifest {name} has version {file.meta.get('version')}, not {VERSION}: upgrade tiercache"
        )
    if file.meta.get("kind") not in (
        "objects",
        "attached",
        "clips",
        "table",
        "selection",
        "mix",
        "counted",
        "held",
        "sequences",
    ):
        raise DatasetError(f"the manifest {name} is of an unknown kind, {file.meta.get('kind')!r}: upgrade tiercache")


def composite(
    kind: str, parts: Sequence[ArrayFile], arrays: Arrays, meta: Mapping[str, Any] | None = None
) -> ArrayFile:
    """The manifest of a selection or a mix, which holds its parts' manifests whole."""
    inner = {f"part{number}": np.frombuffer(part.data, np.uint8) for number, part in enumerate(parts)}
    return ArrayFile.build({**(meta or {}), "version": VERSION, "kind": kind, "parts": len(parts)}, {**arrays, **inner})


class _Inner(ArrayFile):
    """A large manifest inside another, which is read in place, so that no process needs memory for a copy."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.digest, self.meta, self.arrays = decode(data, _INNER, verify=False)


def parts_of(file: ArrayFile) -> list[ArrayFile]:
    """The manifests inside a `composite`."""
    inner = (file.arrays[f"part{number}"].data for number in range(file.meta["parts"]))
    return [_Inner(data) if len(data) > LARGE_BYTES else ArrayFile(sealed_memfd([data]), _INNER) for data in inner]


@dataclass
class Index:
    """What a format found. `identity` is whatever else, besides objects and counts, decides its samples.

    `inflated` has each object's inflated size, or an estimate of it, and -1 for one that is not compressed whole.
    """

    objects: ObjectTable
    counts: Ints | None = None
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    identity: object = None
    skipped: list[str] = field(default_factory=list)
    inflated: Ints | None = None

    def to_file(self, format: str, options: dict[str, Any], root: str, kind: str = "objects") -> ArrayFile:
        arrays = self.objects.store() | self.arrays
        if self.counts is not None:
            arrays["starts"] = starts_of(self.counts)
        if self.inflated is not None and (self.inflated >= 0).any():
            arrays["inflated"] = self.inflated
        meta = {
            "version": VERSION,
            "kind": kind,
            "format": format,
            "options": options,
            "root": root,
            "skipped": self.skipped,
            "fingerprint": digest(format, self.objects.portable_digests(), self.counts, self.identity),
        }
        return ArrayFile.build(self.meta | meta, arrays)


class Manifest:
    def __init__(self, file: ArrayFile) -> None:
        self.file, self.meta, self.arrays = file, file.meta, file.arrays
        self.objects = objects = ObjectTable.load(file.arrays)
        self.starts: Ints | None = file.arrays.get("starts")
        self.samples = len(objects) if self.starts is None else int(self.starts[-1])
        self.root: str = file.meta["root"]
        self.table = Table.of(objects, None if isinstance(file, _Inner) else file)
        inflated = file.arrays.get("inflated")
        self.sizes: Ints = objects.sizes if inflated is None else np.where(inflated < 0, objects.sizes, inflated)
        """What a format's offsets count in: for a compressed object, its inflated size."""

    def place(self, indices: Ints) -> tuple[Ints, Ints]:
        """Each sample's object, and its number within that."""
        assert self.starts is not None
        rows = self.starts.searchsorted(indices, "right") - 1
        return rows, indices - self.starts[rows]

    def relative_keys(self, rows: Ints) -> list[str]:
        if not self.is_signed:
            return self.objects.urls.pick(rows, len(self.root.encode()))
        return [signatures.unsigned(url)[len(self.root) :] for url in self.objects.urls.pick(rows)]

    @cached_property
    def is_signed(self) -> bool:
        return signatures.first_signed(self.objects) is not None
