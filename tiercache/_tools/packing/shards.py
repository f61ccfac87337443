"""Where every byte of every shard goes, worked out from names and sizes alone. No I/O.

So a later run knows what each shard must be, and the manifest needs no scan.
"""

import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tiercache._formats.webdataset.shard_index import ShardIndex
from tiercache._tools.packing.naming import Sample

_END_BYTES = 2 * tarfile.BLOCKSIZE
_LARGEST_PLAIN_SIZE = 8**11 - 1


class PackedMember(NamedTuple):
    """One member of a shard. `content` is a file's position among the source's keys, or else the bytes themselves."""

    key: str
    extension: str
    size: int
    content: int | bytes

    def header(self) -> bytes:
        """The member's tar header, with no time and no owner, so that the same files give the same shards."""
        info = tarfile.TarInfo(f"{self.key}.{self.extension}")
        info.size = self.size
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")

    @property
    def header_bytes(self) -> int:
        is_short = len(self.key) + len(self.extension) < tarfile.LENGTH_NAME
        is_plain = is_short and self.key.isascii() and self.size <= _LARGEST_PLAIN_SIZE
        return tarfile.BLOCKSIZE if is_plain else len(self.header())

    @property
    def padding_bytes(self) -> int:
        return -self.size % tarfile.BLOCKSIZE

    @property
    def total_bytes(self) -> int:
        return self.header_bytes + self.size + self.padding_bytes


def _archive_bytes(member_bytes: int) -> int:
    return -(-(member_bytes + _END_BYTES) // tarfile.RECORDSIZE) * tarfile.RECORDSIZE


@dataclass
class Shard:
    samples: list[list[PackedMember]] = field(default_factory=list)
    member_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return _archive_bytes(self.member_bytes)

    @property
    def members(self) -> list[PackedMember]:
        return [member for sample in self.samples for member in sample]

    def parts(self, files: Iterator[bytes]) -> Iterator[bytes]:
        """The archive. `files` gives the contents of the members that are files, in their order."""
        for member in self.members:
            yield member.header()
            yield member.content if isinstance(member.content, bytes) else next(files)
            yield bytes(member.padding_bytes)
        yield bytes(self.size_bytes - self.member_bytes)

    def index(self) -> ShardIndex:
        at, placed = 0, []
        for sample in self.samples:
            fields = {}
            for member in sample:
                fields[member.extension.lower()] = at + member.header_bytes, member.size
                at += member.total_bytes
            placed.append((sample[0].key, fields))
        return ShardIndex.of(placed)


def members_of(sample: Sample, sizes: Sequence[int], labels: Sequence[int] | None) -> list[PackedMember]:
    members = [PackedMember(sample.key, extension, sizes[row], row) for extension, row in sample.files]
    if labels is not None:
        text = b"%d" % labels[sample.files[0][1]]
        members.append(PackedMember(sample.key, "cls", len(text), text))
    return members


def filled(samples: Iterable[list[PackedMember]], most_bytes: int | None, most_samples: int | None) -> list[Shard]:
    """Each shard takes samples until the next would pass a limit, and at least one."""
    shards: list[Shard] = []
    for sample in samples:
        size = sum(member.total_bytes for member in sample)
        if (
            not shards
            or len(shards[-1].samples) == most_samples
            or (most_bytes is not None and _archive_bytes(shards[-1].member_bytes + size) > most_bytes)
        ):
            shards.append(Shard())
        shards[-1].samples.append(sample)
        shards[-1].member_bytes += size
    return shards
