"""Finds the tables of objects in a listing or a manifest."""

from collections.abc import Iterator

from tiercache._base.arrayfile import Arrays, decode
from tiercache._base.objects import ObjectTable


def tables_in(arrays: Arrays) -> Iterator[ObjectTable]:
    """Yield the table of a listing or a manifest, or those of the parts of a selection or a mix."""
    if "digests" in arrays and "urls.text" in arrays:
        yield ObjectTable.load(arrays)
    elif "part0" in arrays:
        for name in filter(lambda name: name.startswith("part"), arrays):
            yield from tables_in(decode(arrays[name].data, name, verify=False)[2])
