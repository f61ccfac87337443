"""Reading one field of all of a dataset's samples, and finding samples by their keys."""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.column_arrays import ColumnWriter, StoredColumns, UnstorableError
from tiercache._base.columns import ABSENT, Columns, as_objects
from tiercache._base.progress import progress
from tiercache._base.ranges import Ints
from tiercache._base.units import GIB, KIB, MIB
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Wanted
from tiercache._formats.common import tabular
from tiercache._formats.located import Read
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError, SampleError

_FIRST_BLOCK_ROWS, _BLOCK_ROWS, _BLOCK_BYTES = 64, 32768, 64 * MIB
# The node keeps a column as a file up to these sizes. A larger one is read from the tiers again.
_KEPT_ROW_BYTES, _KEPT_BYTES = 2 * KIB, GIB
_EXACT_IN_FLOAT = 1 << 53

_Values = list[Any] | NDArray[Any]


class Fields(Protocol):
    """The part of `Dataset` that this module uses."""

    def __len__(self) -> int: ...
    def layout(self, whole_objects: bool) -> Layout: ...
    def keys_at(self, indices: Ints) -> list[str]: ...
    def field_names(self) -> list[str]: ...
    def load_field(self, name: str, indices: Ints, read: Read) -> Columns: ...
    def read_now(self, wanted: Wanted, sink: Sink) -> None: ...
    def kept(self, recipe: object, make: Callable[[], ArrayFile]) -> tuple[str, ArrayFile]: ...


def blocks(data: Fields) -> Iterator[tuple[Ints, Read]]:
    """Yield consecutive numbers for all samples, with the function to read each block, whose bytes size the next."""
    first, count, read_bytes = 0, _FIRST_BLOCK_ROWS, 0

    def read(wanted: Wanted, sink: Sink) -> None:
        nonlocal read_bytes
        read_bytes += wanted.ranges.total_bytes
        data.read_now(wanted, sink)

    with progress("reading columns", len(data), " samples") as bar:
        while len(block := np.arange(first, min(first + count, len(data)))):
            yield block, read
            bar.update(len(block))
            first, count = first + count, max(1, min(8 * count, _BLOCK_ROWS, count * _BLOCK_BYTES // (read_bytes + 1)))
            read_bytes = 0


def _loaded(data: Fields, name: str, layout: Layout) -> Iterator[_Values]:
    """Yield the field's values in the order of storage, with None where a sample lacks it."""
    is_known = not len(data)
    for places, read in blocks(data):
        column = data.load_field(name, layout.index_at(places), read).get(name)
        is_known |= column is not None
        if isinstance(column, np.ndarray) and column.dtype != object:
            yield column
        else:
            yield [None] * len(places) if column is None else [None if value is ABSENT else value for value in column]
    if not is_known:
        tabular.check_known([name], [other for other in data.field_names() if other != name], repr(data))


def _values(data: Fields, name: str, layout: Layout) -> Iterator[_Values]:
    """Yield what `_loaded` does, from the node's copy of the column where that is small enough to have one."""

    def make() -> ArrayFile:
        writer = ColumnWriter(min(_KEPT_ROW_BYTES, _KEPT_BYTES / len(data)))
        for values in _loaded(data, name, layout):
            writer.add({name: values}, len(values))
        return ArrayFile.build({}, writer.store())

    try:
        stored = StoredColumns(data.kept(["column", name], make)[1].arrays)
    except UnstorableError:
        return _loaded(data, name, layout)
    firsts = range(0, len(data), _BLOCK_ROWS)
    return (stored.take(np.arange(first, min(first + _BLOCK_ROWS, len(data))))[name] for first in firsts)


def _array_of(values: list[Any]) -> NDArray[Any]:
    """Return numbers, or rows of numbers of one shape, in a numeric array, and anything else as objects."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if not kinds or any(issubclass(kind, str | bytes | dict) for kind in kinds):
        return as_objects(values)
    has_gaps, is_flat = len(present) < len(values), all(issubclass(kind, numbers.Real) for kind in kinds)
    with contextlib.suppress(ValueError, TypeError):  # as for rows of several lengths
        array = np.array([np.nan if value is None else value for value in values] if has_gaps and is_flat else values)
        is_rounded = (
            is_flat
            and array.dtype.kind == "f"
            and any(isinstance(value, numbers.Integral) and abs(int(value)) > _EXACT_IN_FLOAT for value in present)
        )
        if array.dtype.kind in "biufc" and not is_rounded:
            return array
    return as_objects(values)


def _listed(values: _Values) -> list[Any]:
    return values.tolist() if isinstance(values, np.ndarray) and values.ndim == 1 else list(values)


def column(data: Fields, name: str, decode: Callable[[Any], Any] | None) -> NDArray[Any]:
    """Do what `Dataset.column` says."""
    if not isinstance(name, str) or not (decode is None or callable(decode)):
        raise ConfigError(f"column takes a field's name and optionally a function, not {name!r} and {decode!r}")
    if not len(data):
        return np.empty(0)
    layout, parts, first = data.layout(False), list[_Values](), 0
    indices = layout.index_at(np.arange(len(data)))
    for values in _values(data, name, layout):
        if decode:
            values = _listed(values)
            for at, value in enumerate(values):
                try:
                    values[at] = None if value is None else decode(value)
                except Exception as error:
                    key = data.keys_at(indices[first + at :][:1])[0]
                    cause = f"{type(error).__name__}: {error}"
                    raise SampleError(f"cannot decode the {name} of the sample {key}: {cause}") from error
        parts.append(values)
        first += len(values)
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
        stored = np.concatenate(arrays)
    else:
        stored = _array_of([value for part in parts for value in _listed(part)])
    result = np.empty_like(stored)
    result[indices] = stored
    return result


def indices_of(keys: Sequence[str], all_keys: Iterable[str]) -> Ints:
    """Return the index of the one sample that has each key."""
    found = dict.fromkeys(keys, -1)
    example = None
    for index, key in enumerate(all_keys):
        example = example or key
        if key in found:
            if found[key] >= 0:
                raise ConfigError(
                    f"the samples {found[key]} and {index} both have the key {key!r}: select by index, or take all "
                    "that have your keys with a mask, numpy.isin(data.keys, keys)"
                )
            found[key] = index
    if absent := [key for key, index in found.items() if index < 0]:
        raise ConfigError(
            f"no sample has the key {absent[0]!r}, and {len(absent):,} of the {len(found):,} keys are absent in all "
            f"(the first sample's is {example!r}): leave those out, as with img2dataset's status == \"success\""
        )
    return np.fromiter(map(found.__getitem__, keys), np.int64, len(keys))
