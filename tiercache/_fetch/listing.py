"""Listing a prefix, in parallel once it proves large.

A store gives pages one after another, so a walk that has many left hands the upper part of its keys
to a new walk. Where to split is a guess from the keys seen: a bad guess wastes one request, never a
key. Each full page allows one split, so requests stay under twice the pages.

Splitting is right only where the store guarantees byte order. Any other store is listed page after page, by its own
continuation tokens alone, however sorted its first pages look.
"""

import asyncio
import bisect
import contextlib
import functools
import string
from collections.abc import Callable, Coroutine, Sequence

from tiercache._base.objects import ObjectInfo
from tiercache._base.spool import CreateFile, Spool
from tiercache._cost.meter import Meter
from tiercache._fetch.fetcher import Fetcher
from tiercache._origins.base import Origin, Page
from tiercache.errors import StoreError

_SEQUENTIAL_PAGES = 8
_MAX_WALKS = 32
_MIN_PAGES_A_WALK = 3
_MAX_POSITIONS = 96
_CLASSES = (string.digits, "abcdef", string.ascii_lowercase, string.ascii_uppercase)

OnPage = Callable[[int, list[ObjectInfo]], None]
"""Takes the count of objects so far, and the latest page's, sorted. A listing that starts again repeats them."""


def _alphabets(keys: Sequence[str]) -> list[str]:
    """For each position in a key, the characters that keys like these may have there."""
    alphabets = []
    for position in range(min(_MAX_POSITIONS, max(map(len, keys)))):
        seen = {key[position] for key in keys if len(key) > position}
        kinds = {next((kind for kind in _CLASSES if character in kind), character) for character in seen}
        alphabets.append("".join(sorted(set("".join(kinds)))))
    return alphabets


def split_key(page: Sequence[str], upper: str | None, stride_pages: int) -> str | None:
    """Choose a key some pages past `page` and below `upper` to split at, or None if too few keys seem left."""
    alphabets = _alphabets([*page[:: len(page) // 32 + 1], page[-1], upper or ""])

    def number(key: str) -> int:
        value = 0
        for alphabet, character in zip(alphabets, key.ljust(len(alphabets), "\0"), strict=False):
            value = value * len(alphabet) + min(bisect.bisect_left(alphabet, character), len(alphabet) - 1)
        return value

    last = number(page[-1])
    span = max(1, last - number(page[0]))
    room = number(upper or "\U0010ffff" * len(alphabets)) - last
    if room < 2 * _MIN_PAGES_A_WALK * span:
        return None
    value, characters = last + min(room // 2, span * stride_pages), []
    for alphabet in reversed(alphabets):
        value, digit = divmod(value, len(alphabet))
        characters.append(alphabet[digit])
    key = "".join(reversed(characters))
    return key if page[-1] < key and (upper is None or key < upper) else None


class _DisorderError(Exception):
    """A store that should list in byte order did not, after its listing had been split."""


async def list_prefix(
    fetcher: Fetcher,
    origin: Origin,
    prefix: str,
    meter: Meter,
    timeout_seconds: float,
    found: OnPage,
    create_file: CreateFile,
) -> Spool:
    """List every object under `prefix` except folder markers."""

    async def ask(after: str | None, token: str | None) -> Page:
        call = functools.partial(origin.list_page, prefix, after, token)
        return await fetcher.ask(origin, "list", f"{origin.root}/{prefix}", call, meter, timeout_seconds)

    with contextlib.suppress(_DisorderError):
        return await _Listing(origin, ask, found, Spool(create_file), may_split=True).run()
    return await _Listing(origin, ask, found, Spool(create_file), may_split=False).run()


class _Listing:
    """One pass over a prefix. Each of its walks lists the keys above `after`, up to and including `upper`."""

    def __init__(
        self,
        origin: Origin,
        ask: Callable[[str | None, str | None], Coroutine[None, None, Page]],
        found: OnPage,
        spool: Spool,
        may_split: bool,
    ) -> None:
        self._origin, self._ask, self._found, self._may_split = origin, ask, found, may_split
        self._spool, self._group = spool, asyncio.TaskGroup()
        self._walks, self._pages, self._is_split = 1, 0, False
        self._first_keys: dict[str, str] = {}
        """The key that follows each split, as the first of the two walks around it to get there saw it."""
        self._count = 0

    async def run(self) -> Spool:
        try:
            async with self._group:
                self._group.create_task(self._walk(None, None))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return self._spool

    async def _walk(self, after: str | None, upper: str | None) -> None:
        skip, last_key, tokens = len(self._origin.root) + 1, after or "", set[str]()
        page = await self._ask(after, None)
        while True:
            keys, following = [info.url[skip:] for info in page.objects], None
            if self._may_split and keys:
                self._check_order(last_key, keys)
                self._check_seams([upper, after] if last_key == after else [upper], keys)
                last_key = keys[-1]
            if page.token is not None and (upper is None or last_key < upper):
                if page.token in tokens:
                    raise StoreError(f"the listing of {self._origin.root} goes round in circles: check the endpoint")
                tokens.add(page.token)
                following = self._group.create_task(self._ask(after, page.token))
                await asyncio.sleep(0)  # the store works on the next page while this one is filed
            objects = page.objects if upper is None else page.objects[: bisect.bisect_right(keys, upper)]
            await self._file([*objects, *(ObjectInfo(url, 0, "") for url in page.folders)])
            if following is None:
                self._walks -= 1
                return
            if self._should_split and len(keys) > 1 and (middle := split_key(keys, upper, max(self._pages, 8))):
                self._walks, self._is_split = self._walks + 1, True
                self._group.create_task(self._walk(middle, upper))
                upper = middle
            page = await following

    @property
    def _should_split(self) -> bool:
        is_ordered = self._may_split and self._origin.lists_from_key
        return is_ordered and self._pages >= _SEQUENTIAL_PAGES and self._walks < _MAX_WALKS

    def _check_order(self, last_key: str, keys: list[str]) -> None:
        """Stop splitting if the keys are not in byte order, since any server can claim to be one that sorts them."""
        if keys[0] <= last_key or keys != sorted(keys):
            if self._is_split:
                raise _DisorderError
            self._may_split = False

    def _check_seams(self, splits: list[str | None], keys: list[str]) -> None:
        """Raise unless the walks on both sides of a split agree on the key that follows it."""
        for split in filter(None, splits):
            following = keys[bisect.bisect_right(keys, split) :]
            if following and self._first_keys.setdefault(split, following[0]) != following[0]:
                raise _DisorderError

    async def _file(self, listed: list[ObjectInfo]) -> None:
        self._pages += 1
        listed, objects = sorted(listed), []
        for place, info in enumerate(listed, start=1):
            if info.size or not info.url.endswith("/"):
                objects.append(info)
            elif place == len(listed) or not listed[place].url.startswith(info.url):
                self._spool.add_empty_folder(info.url)
        if objects:
            self._count += len(objects)
            self._found(self._count, objects)
            await self._spool.add(objects)
