"""A bucket that makes up its objects, so that ten million of them take no memory."""

import re
from collections.abc import Iterator, Mapping, Sequence

from tiercache._cli.demo.store import Bucket, DemoObject

_KEY = re.compile(r"class-\d{5}/(\d{10})\.jpg")
_CLASS_OBJECTS = 10_000
CONTENT = bytes(range(100))


def key_of(number: int) -> str:
    return f"class-{number // _CLASS_OBJECTS:05d}/{number:010d}.jpg"


class _Keys(Sequence[str]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number):
        return key_of(range(self._count)[number])


class _Objects(Mapping[str, DemoObject]):
    def __init__(self, keys: _Keys) -> None:
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> DemoObject:
        if not (match := _KEY.fullmatch(key)) or int(match[1]) >= len(self):
            raise KeyError(key)
        return DemoObject(CONTENT, len(CONTENT), f"{int(match[1]):032x}")


class InventedBucket(Bucket):
    """It cannot be written to. Its keys look like an image folder's, and each object holds `CONTENT`."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._keys = _Keys(count)
        self.objects = _Objects(self._keys)
