"""A table that the program holds, such as a data frame or a query's result. Its manifest has the rows themselves."""

from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile, sealed_memfd
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints
from tiercache._client.cache import Cache
from tiercache._datasets.base import UNPICKLERS, Dataset
from tiercache._formats.located import Located, Read
from tiercache._order.layout import Layout

# How DuckDB's connections and ADBC's cursors give their results.
_READERS = ("to_arrow_reader", "fetch_record_batch")


def is_table(value: object) -> bool:
    """Say whether this gives an Arrow stream of rows. One column of URLs gives a stream too, but is no table."""
    kind = type(value)
    is_column = hasattr(kind, "__iter__") and not (hasattr(kind, "columns") or hasattr(kind, "schema"))
    return (hasattr(kind, "__arrow_c_stream__") and not is_column) or any(hasattr(kind, name) for name in _READERS)


class InMemory(Dataset):
    is_in_memory = True

    def __init__(self, cache: Cache, file: ArrayFile) -> None:
        from tiercache._formats.arrow.streams import StoredRows  # it needs an extra

        self.cache, self._file, self._rows = cache, file, StoredRows(file.arrays)
        self.fingerprint = file.meta["fingerprint"]

    @classmethod
    def of(cls, cache: Cache, table: Any, columns: list[str] | None) -> "InMemory":
        """Copy the table's rows, so that no later change to it reaches a job."""
        from tiercache._formats.arrow.streams import manifest_of

        if not hasattr(table, "__arrow_c_stream__"):
            table = next(getattr(table, name) for name in _READERS if hasattr(table, name))()
        elif type(getattr(table, "index", None)).__name__ == "RangeIndex" and table.index.name not in (None, *table):
            table = table.reset_index()  # pandas leaves an index of evenly spaced numbers out of its stream
        return cls(cache, manifest_of(table, columns))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.from_pickle, ("table", self.cache, bytes(self._file.data))

    def __repr__(self) -> str:
        return f"<tiercache.Dataset of {len(self):,} rows in memory>"

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def classes(self) -> list[str]:
        raise AttributeError("a table has no classes: only imagefolder does")

    def layout(self, whole_objects: bool) -> Layout:
        return Layout.of_singles(len(self), 0)

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return []

    def load(self, indices: Ints, read: Read) -> Columns:
        columns = self._rows.take(indices)
        return {name: columns[name] for name in self._file.meta["columns"]}

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        return self._rows.take(indices)

    def keys_at(self, indices: Ints) -> list[str]:
        return np.char.mod("%d", indices).tolist() if len(indices) else []

    def to_file(self) -> ArrayFile:
        return self._file


UNPICKLERS["table"] = lambda cache, data: InMemory(cache, ArrayFile(sealed_memfd([data]), "in a pickle"))
