"""A tar's members, grouped into samples by WebDataset's keys and fields. No I/O."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import Arrays
from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._base.strings import Strings
from tiercache._formats.webdataset.tar import HardLink, Member, TarError

_METADATA = re.compile(r"__[^/]*__($|/)")

Fields = dict[str, tuple[int, int]]
"""The offset and size of each of a sample's members."""
Sample = tuple[str, Fields]


# A sample's `scattering`: how its shard holds samples.
IN_ORDER, APART, LINKED = range(3)


def consecutive(members: Iterable[Member]) -> Iterator[Sample]:
    """Each run of members whose names agree up to the first dot of their last part, as WebDataset reads them."""
    key, fields = "", Fields()
    for name, offset, size in members:
        folder, slash, base = name.rpartition("/")
        stem, dot, extension = base.partition(".")
        if not (stem and dot) or (name.startswith("__") and _METADATA.match(name)):
            continue
        if folder + slash + stem != key:
            if fields:
                yield key, fields
            key, fields = folder + slash + stem, {}
        if extension.lower() in fields:
            raise TarError(f"the member {name} at byte {offset} repeats a field of its sample")
        fields[extension.lower()] = offset, size
    if fields:
        yield key, fields


def grouped(members: Iterable[Member]) -> list[Sample]:
    """Samples in the order of their first members. A key that comes back with a field that it has is a new sample."""
    samples: list[Sample] = []
    latest: dict[str, Fields] = {}
    for key, fields in consecutive(members):
        if key in latest and latest[key].keys().isdisjoint(fields):
            latest[key].update(fields)
        else:
            latest[key] = fields
            samples.append((key, fields))
    return samples


@dataclass(frozen=True)
class ShardIndex:
    """Samples as arrays. `members` has a row for each: its field's number, its offset and its size."""

    keys: Strings
    firsts: Ints
    members: Ints
    fields: Strings
    scattering: NDArray[np.int8]
    """An entry for each sample. It is stored only if some are not `IN_ORDER`."""

    @classmethod
    def of_shard(cls, members: Iterable[Member]) -> "ShardIndex":
        members = list(members)
        index = cls.of(grouped(members))
        starts, ends = index.members[:, 1], index.members[:, 1] + index.members[:, 2]
        if any(isinstance(member, HardLink) for member in members):
            index.scattering[:] = LINKED
        elif (starts[1:] < ends[:-1]).any():
            index.scattering[:] = APART
        return index

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "ShardIndex":
        numbers: dict[str, int] = {}
        keys, counts, rows = [], [], []
        for key, fields in samples:
            keys.append(key)
            counts.append(len(fields))
            rows += [(numbers.setdefault(name, len(numbers)), *place) for name, place in fields.items()]
        members, scattering = ints(rows).reshape(-1, 3), np.full(len(keys), IN_ORDER, np.int8)
        return cls(Strings.of(keys), starts_of(ints(counts)), members, Strings.of(numbers), scattering)

    @classmethod
    def join(cls, parts: Sequence["ShardIndex"]) -> "ShardIndex":
        numbers: dict[str, int] = {}
        renumbered = [ints([numbers.setdefault(name, len(numbers)) for name in part.fields]) for part in parts]
        firsts = starts_of(np.concatenate([np.diff(part.firsts) for part in parts]))
        members = np.concatenate([part.members for part in parts])
        members[:, 0] = np.concatenate([new[part.members[:, 0]] for new, part in zip(renumbered, parts, strict=True)])
        scattering = np.concatenate([part.scattering for part in parts])
        return cls(Strings.join([part.keys for part in parts]), firsts, members, Strings.of(numbers), scattering)

    @classmethod
    def load(cls, arrays: Arrays) -> "ShardIndex":
        keys, fields = Strings.load(arrays, "keys"), Strings.load(arrays, "fields")
        scattering = arrays.get("scattering", np.broadcast_to(np.int8(IN_ORDER), len(keys)))
        return cls(keys, arrays["firsts"], arrays["members"], fields, scattering)

    def store(self) -> dict[str, NDArray[Any]]:
        return {
            **self.keys.store("keys"),
            "firsts": self.firsts,
            "members": self.members,
            **self.fields.store("fields"),
            **({"scattering": self.scattering} if (self.scattering != IN_ORDER).any() else {}),
        }

    def __len__(self) -> int:
        return len(self.keys)

    def sample(self, number: int) -> Sample:
        rows = self.members[self.firsts[number] : self.firsts[number + 1]].tolist()
        return self.keys[number], {self.fields[field]: (offset, size) for field, offset, size in rows}

    def part(self, first: int, end: int) -> "ShardIndex":
        firsts, keys = self.firsts[first : end + 1], self.keys.take(np.arange(first, end))
        members = self.members[firsts[0] : firsts[-1]]
        return ShardIndex(keys, firsts - firsts[0], members, self.fields, self.scattering[first:end])

    def extensions(self) -> set[str]:
        """The extensions that this shard's samples have."""
        return {self.fields[field] for field in np.unique(self.members[:, 0]).tolist()}

    def renamed(self, wanted: dict[str, list[str]]) -> tuple["ShardIndex", list[str]]:
        """Only the wanted fields, each from the first of its extensions that a sample has.

        Samples that lack one are left out, and described.
        """
        owners = np.arange(len(self)).repeat(np.diff(self.firsts))
        numbers = {name: number for number, name in enumerate(self.fields)}
        picks = np.full((len(self), len(wanted)), -1)
        for column, extensions in enumerate(wanted.values()):
            for extension in reversed(extensions):
                rows = np.flatnonzero(self.members[:, 0] == numbers.get(extension, -1))
                picks[owners[rows], column] = rows
        complete = (picks >= 0).all(axis=1)
        lacks = list(wanted.values())
        problems = [
            f"the sample {self.keys[row]} has no {' or '.join(lacks[int(picks[row].argmin())])} member, "
            f"only {', '.join(self.sample(row)[1])}"
            for row in np.flatnonzero(~complete).tolist()
            if self.keys[row].rpartition("/")[2].upper() not in ("README", "LICENSE")
        ]
        kept = np.flatnonzero(complete)
        members = self.members[picks[kept].reshape(-1)]
        members[:, 0] = np.tile(np.arange(len(wanted)), len(kept))
        firsts = np.arange(len(kept) + 1) * len(wanted)
        return ShardIndex(self.keys.take(kept), firsts, members, Strings.of(wanted), self.scattering[kept]), problems
