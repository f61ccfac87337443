"""Brace patterns, such as `shard-{000..127}.tar`."""

import re

import braceexpand

from tiercache._base import signatures
from tiercache.errors import ConfigError

_MAX_NAMES = 1_000_000
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def _range_length(text: str) -> int:
    """Return how many names `0..9` or `a..z..2` stands for. Any other text stands for itself."""
    match = _RANGE.fullmatch(text.removesuffix("\n"))
    if match is None or match[1].isalpha() != match[2].isalpha():
        return 1
    first, last = (_LETTERS.index(end) if end.isalpha() else int(end) for end in match.group(1, 2))
    return abs(last - first) // (int(match[3] or 1) or 1) + 1


def _count(pattern: str) -> int:
    """The number of names, found without making them: `braceexpand` makes all of a range before it gives the first."""
    # For each open brace: the names of its finished alternatives, and those of the present one so far.
    stack = [[0, 1]]
    for token in re.findall(r"\{[^{},]*\}|[{},]", pattern):
        if token == "{":
            stack.append([0, 1])
        elif len(token) > 1:
            stack[-1][1] *= _range_length(token[1:-1])
        elif len(stack) > 1 and token == ",":
            stack[-1] = [sum(stack[-1]), 1]
        elif len(stack) > 1:
            names = sum(stack.pop())
            stack[-1][1] *= names
    return max(map(sum, stack))


def check_size(pattern: str) -> None:
    try:
        is_too_large = _count(pattern) > _MAX_NAMES
    except ValueError:  # Python parses no number of over 4,300 digits
        is_too_large = True
    if is_too_large:
        raise ConfigError(f"{signatures.hidden(pattern)} names over a million objects: use a prefix or a glob")


def expansions(pattern: str) -> list[str]:
    """Return the names that a pattern stands for. Unbalanced braces are part of a name."""
    check_size(pattern)
    try:
        return list(braceexpand.braceexpand(pattern, escape=False))
    except ValueError:
        return [pattern]
