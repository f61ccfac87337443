"""Samples stored as columns, with a list or an array for each field."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints

Columns: TypeAlias = dict[str, list[Any] | NDArray[Any]]
"""An array of objects is a field that must be a list in every batch, even in one where it has only numbers."""

ABSENT: Any = object()
"""Stands where a sample lacks a field that others have."""


def as_objects(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _values(column: list[Any] | NDArray[Any]) -> list[Any] | NDArray[Any]:
    """Turn a one-dimensional array into a list, so that samples hold Python's numbers and not NumPy's."""
    return column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column


def samples_of(columns: Columns, count: int) -> list[dict[str, Any]]:
    samples: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in columns.items():
        for sample, value in zip(samples, _values(column), strict=True):
            if value is not ABSENT:
                sample[name] = value
    return samples


def scattered(parts: Sequence[tuple[Ints, Columns]], count: int) -> Columns:
    """Join several sets of columns into one of `count` rows. Each set comes with the positions of its rows."""
    joined: Columns = {}
    for name in dict.fromkeys(name for _, columns in parts for name in columns):
        pieces = [columns.get(name) for _, columns in parts]
        arrays = [piece for piece in pieces if isinstance(piece, np.ndarray)]
        if len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
            joined[name] = array = np.empty((count, *arrays[0].shape[1:]), np.result_type(*arrays))
            for (positions, _), piece in zip(parts, arrays, strict=True):
                array[positions] = piece
            continue
        joined[name] = values = [ABSENT] * count
        for positions, columns in parts:
            for position, value in zip(positions.tolist(), _values(columns.get(name, [])), strict=False):
                values[position] = value
    return joined
