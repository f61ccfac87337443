"""Listing a prefix, in parallel once it proves large.

A store gives pages one after another, so a walk that has many left hands the upper part of its keys
to a new walk. Where to split is a guess from the keys seen: a bad guess wastes one request, never a
key. Each full page allows one split, so requests stay under twice the pages.
"""

import asyncio
import bisect
import functools
import string
from collections.abc import Callable, Sequence

from tiercache._base.objects import ObjectTable
from tiercache._base.spool import Spool
from tiercache._cost.meter import Meter
from tiercache._fetch.fetcher import Fetcher
from tiercache._origins.base import Origin, Page

_SEQUENTIAL_PAGES = 8
_MAX_WALKS = 32
_MIN_PAGES_A_WALK = 3
_MAX_POSITIONS = 96
_CLASSES = (string.digits, "abcdef", string.ascii_lowercase, string.ascii_uppercase)


def _alphabets(keys: Sequence[str]) -> list[str]:
    """For each position in a key, the characters that keys like these may have there."""
    alphabets = []
    for position in range(min(_MAX_POSITIONS, max(map(len, keys)))):
        seen = {key[position] for key in keys if len(key) > position}
        kinds = {next((kind for kind in _CLASSES if character in kind), character) for character in seen}
        alphabets.append("".join(sorted(set("".join(kinds)))))
    return alphabets


def split_key(page: Sequence[str], upper: str | None, stride_pages: int) -> str | None:
    """A key some pages past `page` and below `upper`, or None if too few keys seem left."""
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


async def list_prefix(
    fetcher: Fetcher, origin: Origin, prefix: str, meter: Meter, patience: float, found: Callable[[int], None]
) -> Spool:
    """Every object under `prefix` but folder markers. `found` is told of each page's count."""
    spool = Spool()
    walks = pages = 0
    skip = len(origin.root) + 1

    async def walk(after: str | None, upper: str | None) -> None:
        nonlocal walks, pages

        async def ask(token: str | None) -> Page:
            call = functools.partial(origin.list_page, prefix, after, token)
            return await fetcher.ask(origin, "list", f"{origin.root}/{prefix}", call, meter, patience)

        page = await ask(None)
        while True:
            keys, following = [info.url[skip:] for info in page.objects], None
            if page.token is not None and not (keys and upper is not None and keys[-1] >= upper):
                following = group.create_task(ask(page.token))
                await asyncio.sleep(0)  # the store works on the next page while this one is filed
            objects = [
                info
                for info, key in zip(page.objects, keys, strict=True)
                if (after is None or key > after)
                and (upper is None or key <= upper)
                and (info.size or not info.url.endswith("/"))
            ]
            if objects:
                spool.add(ObjectTable.of(sorted(objects)))
                found(len(objects))
            pages += 1
            if following is None:
                walks -= 1
                return
            may_split = origin.lists_from_key and pages >= _SEQUENTIAL_PAGES and walks < _MAX_WALKS
            if may_split and len(keys) > 1 and (middle := split_key(keys, upper, max(pages, 8))):
                walks += 1
                group.create_task(walk(middle, upper))
                upper = middle
            page = await following

    try:
        async with asyncio.TaskGroup() as group:
            walks = 1
            group.create_task(walk(None, None))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return spool
