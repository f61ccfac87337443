"""The rows of an Arrow stream as the arrays of a manifest, in the records that Parquet's row groups become."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile, Arrays
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints, starts_of
from tiercache._formats import manifest
from tiercache._formats.arrow.rows import RowParser, records_of, streams_of
from tiercache._formats.arrow.schema import signatures
from tiercache._formats.arrow.types import has_union, pa
from tiercache._formats.common import tabular
from tiercache.errors import ConfigError, DatasetError

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # which a filtered frame of pandas has


def _plain(field: Any) -> Any:
    """Return a field of categories as one of their values. pyarrow cannot read back those of `pandas.cut`."""
    return pa.field(field.name, field.type.value_type) if pa.types.is_dictionary(field.type) else field


def manifest_of(table: Any, columns: list[str] | None) -> ArrayFile:
    """Return the manifest of an object with the Arrow stream interface. Samples have only `columns`, if given."""
    try:
        kinds = getattr(table, "schema", None)  # Polars would give the addresses of its Python objects
        for name, kind in kinds.items() if isinstance(kinds, Mapping) else ():
            if str(kind) == "Object":
                raise ValueError(f"the column {name!r} holds Python objects")
        reader = pa.RecordBatchReader.from_stream(table)
        schema = pa.schema(_plain(field) for field in reader.schema if not _UNNAMED_INDEX.fullmatch(field.name))
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise ValueError(f"it has several columns called {repeated[0]!r}")
        if unions := [field.name for field in schema if has_union(field.type)]:
            raise ValueError(f"the column {unions[0]!r} is a union")
        pieces = []
        for batch in filter(len, reader) if len(schema) else ():
            parts = (streams_of(batch.column(field.name), field.type, clears=True) for field in schema)
            pieces.append(records_of([stream for part in parts for stream in part], len(batch)))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise ConfigError(
            f"cannot read the {type(table).__name__} as a table ({error}): "
            "give each column one name and one plain type, or drop it first"
        ) from None
    tabular.check_known(columns or [], schema.names, "the table")
    if not pieces:
        raise DatasetError(f"the {type(table).__name__} has no rows: check its filter, or whether it was read before")
    records = np.concatenate([data for data, _ in pieces])
    starts = starts_of(np.concatenate([np.diff(starts) for _, starts in pieces]))
    names, types = columns or schema.names, list(signatures({field.name: field.type for field in schema}).items())
    meta = {"version": manifest.VERSION, "kind": "table", "columns": names}
    arrays = {"schema": np.frombuffer(schema.serialize(), np.uint8), "records": records, "record_starts": starts}
    return ArrayFile.build(meta | {"fingerprint": manifest.digest("table", names, types, records, starts)}, arrays)


class StoredRows:
    def __init__(self, arrays: Arrays) -> None:
        self._parser = RowParser(pa.ipc.read_schema(pa.py_buffer(arrays["schema"])), ())
        self._records, self._starts = arrays["records"].data, arrays["record_starts"]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def take(self, rows: Ints) -> Columns:
        starts, ends = self._starts[rows], self._starts[rows + 1]
        data = b"".join([self._records[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])
        return self._parser.columns(np.frombuffer(data, np.uint8), starts_of(ends - starts))
