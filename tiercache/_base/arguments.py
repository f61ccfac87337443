"""Checks on what users pass in."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from tiercache.errors import ConfigError

T = TypeVar("T")


def whole_number(value: Any, name: str, least: int | None = None, most: int | None = None) -> int:
    number = None
    with contextlib.suppress(TypeError):
        number = None if isinstance(value, bool) else operator.index(value)
    if number is not None and most is not None and number > most:
        raise ConfigError(f"{name} cannot be {number}: the limit is {most:,}")
    if number is not None and (least is None or number >= least):
        return number
    bound = "" if least is None else f", at least {least}"
    raise ConfigError(f"{name} cannot be {value!r}: it must be a whole number{bound}")


def one_of(value: object, name: str, allowed: Sequence[T]) -> T:
    for choice in allowed:
        if value == choice:
            return choice
    raise ConfigError(f"{name} cannot be {value!r}: use {' or '.join(map(repr, allowed))}")
