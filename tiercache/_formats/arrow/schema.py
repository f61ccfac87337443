"""The common schema of Parquet or Arrow files that were written at different times, or by different writers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tiercache._formats.arrow.types import ConflictError, common, has_union, pa, signature, stored
from tiercache._formats.common import tabular
from tiercache.errors import ConfigError, DatasetError

Fields = list[tuple[str, Any]]
"""The name and pyarrow type of each column of one file."""

CONFLICT_REMEDY = "Leave the column out with columns=, or open the files as separate datasets"


class Variant(NamedTuple):
    """A type that a column has, and the first file in which it does."""

    kind: Any
    url: str


def signatures(types: Mapping[str, Any]) -> dict[str, str]:
    return {name: signature(kind) for name, kind in types.items()}


class CommonSchema:
    """Builds the common schema, one file at a time. Only the chosen `columns` must have a common type."""

    def __init__(self, columns: list[str] | None) -> None:
        self._columns = columns
        self._types: dict[str, Any] = {}
        self._variants: dict[str, dict[str, Variant]] = {}
        self._known: dict[str, None] = {}
        self._in_every_file: set[str] = set()
        self._urls: list[str] = []
        self._last: tuple[Fields, object] | None = None

    def add(self, url: str, fields: Fields, absent: frozenset[str] = frozenset()) -> None:
        """Add a file's fields. `absent` names those that the file's table has, but the file itself lacks."""
        self._urls.append(url)
        if (fields, absent) == self._last:
            return
        self._last, names = (fields, absent), [name for name, _ in fields]
        if not names:
            raise DatasetError(f"{url} has no columns: leave it out")
        if self._known and self._known.keys().isdisjoint(names):
            raise DatasetError(
                f"the schemas disagree: {url} has the columns {tabular.listed(names)}, and {self._urls[0]} has none "
                "of them. They look like different tables, so open them as separate datasets"
            )
        filled = {name for name, kind in fields if stored(kind) != pa.null()} - absent
        self._in_every_file = self._in_every_file & filled if self._known else filled
        self._known |= dict.fromkeys(names)
        for name, kind in fields:
            if self._columns is None or name in self._columns:
                if names.count(name) > 1 or has_union(kind):
                    cause = "is there twice" if names.count(name) > 1 else f"is a union, {kind}"
                    raise ConfigError(f"the column {name!r} of {url} {cause}: leave it out with columns=")
                self._widen(name, Variant(kind, url))

    def _widen(self, name: str, new: Variant) -> None:
        variants = self._variants.setdefault(name, {})
        if signature(new.kind) in variants:
            return
        earlier = new
        try:
            for earlier in variants.values():
                common(earlier.kind, new.kind)
            self._types[name] = common(self._types.get(name, new.kind), new.kind)
        except ConflictError:
            raise DatasetError(
                f"the schemas disagree: the column {name!r} is {signature(new.kind)} in {new.url}, but "
                f"{signature(earlier.kind)} in {earlier.url}, and no type holds both. {CONFLICT_REMEDY}"
            ) from None
        variants[signature(new.kind)] = new

    def types(self) -> dict[str, Any]:
        """The chosen columns, in order. A column that no file has is misspelt."""
        if not self._urls:
            return {}
        others = f" (like the {len(self._urls) - 1:,} other files)" if len(self._urls) > 2 else ""
        tabular.check_known(self._columns or [], self._known, self._urls[0] + others)
        return {name: self._types[name] for name in self._columns or self._types}

    def drifted(self) -> dict[str, dict[str, str]]:
        """For each chosen column that has several types: the first file with each, by the type's signature."""
        return {
            name: {kind: variant.url for kind, variant in variants.items()}
            for name, variants in self._variants.items()
            if len(variants) > 1
        }

    def partial(self) -> list[str]:
        """The chosen columns of which some file has no value at all."""
        return [name for name in self._types if name not in self._in_every_file]
