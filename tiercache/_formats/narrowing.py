"""Reading one column of a table that was opened with others, or without it."""

import copy

import numpy as np

from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._formats.base import Format, Indexing
from tiercache._formats.common.scanned import ScannedFormat
from tiercache._formats.manifest import Manifest
from tiercache.errors import ConfigError, DatasetError


def narrowed(cache: Cache, format: Format, name: str) -> Format | None:
    """Return a reader of the same samples that has this column and as few others as it can, or None if none has it."""
    kind, saved = type(format), format.manifest
    options, types = saved.meta["options"], format.column_types()
    if types is None or options.get("columns") == [name]:
        return format
    if isinstance(format, ScannedFormat):  # whose rows are read whole, and have the types of all columns
        same = copy.copy(saved)
        same.meta = saved.meta | {"options": options | {"columns": [name]}}
        return kind(same, cache.client) if name in types else None
    fallback = format if name in types else None
    if [*types] == [name] or not (fallback or "columns" in options):
        return fallback
    found = FoundObjects(saved.root, saved.objects, saved.root, [], set(saved.objects.urls), {})
    try:
        index = kind.index(job := Indexing(cache, found, options | {"columns": [name]}, skips=False))
    except (ConfigError, DatasetError):  # as for a column that only a Delta table's log has
        return fallback
    other = kind(Manifest(index.to_file(kind.name, job.options, saved.root)), cache.client)
    has_same_rows = saved.starts is not None and np.array_equal(other.manifest.arrays["starts"], saved.starts)
    own_type = (other.column_types() or {}).get(name)
    return other if has_same_rows and types.get(name, own_type) == own_type else fallback
