"""Which files make a sample, and what they are called in a shard. No I/O.

WebDataset takes a name up to its first dot for the sample's key, and the rest, in lower case, for the field.
Whatever it would misread or pass over in a key is percent-encoded, so `urllib.parse.unquote` gives the name back.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_EXTENSION = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)
# The "seg" of a.seg.png. A number, as in cat.1.jpg, tells samples apart and not fields.
_QUALIFIER = re.compile(r"[A-Za-z][\w-]*", re.ASCII)
_MISREAD = re.compile(
    r"[%\x00-\x1f]"
    r"|\.(?=[^/]*/?\Z)"  # would end the key
    r"|\A_(?=_)"  # would be taken for metadata
    r"|\A/|/\Z|(?<![^/])\.(?=\.?/)"  # would be no file's name, or lead out of the folder on extraction
)


class Sample(NamedTuple):
    key: str
    files: list[tuple[str, int]]
    """Each one's extension in the shard, and its place among the source's keys."""


def _split(key: str) -> tuple[str, str]:
    stem, _, extension = key.rpartition(".")
    return (stem, extension) if stem.rpartition("/")[2] and _EXTENSION.fullmatch(extension) else (key, "bin")


def _joined(stem: str, extension: str, stems: set[str]) -> tuple[str, str]:
    """Return a file's key and extension. Beside a.jpg, the file a.seg.png is that sample's `seg.png`."""
    best = stem, extension
    while "." in stem:
        stem, _, qualifier = stem.rpartition(".")
        if not _QUALIFIER.fullmatch(qualifier):
            break
        extension = f"{qualifier}.{extension}"
        if stem in stems:
            best = stem, extension
    return best


def samples_of(keys: Sequence[str], joins: bool) -> list[Sample]:
    """Every file once, in samples with distinct keys. With `joins`, files that share a stem are one sample."""
    parts = list(map(_split, keys))
    stems = {stem for stem, _ in parts} if joins else set()
    taken: Counter[tuple[str, str]] = Counter()
    samples: dict[str, Sample] = {}
    for row, part in enumerate(parts):
        stem, extension = _joined(*part, stems)
        key = _MISREAD.sub(lambda match: f"%{ord(match[0]):02X}", stem)
        taken[slot := (key, extension.lower() if joins else "")] += 1
        if taken[slot] > 1:
            key += f"%-{taken[slot]}"  # no encoded name has this
        samples.setdefault(key, Sample(key, [])).files.append((extension, row))
    return list(samples.values())
