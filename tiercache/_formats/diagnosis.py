"""Telling a damaged object from one that was opened with the wrong format."""

from tiercache._base.objects import ObjectInfo
from tiercache._base.urls import without_query
from tiercache._formats import magics, registry
from tiercache._formats.base import Indexing
from tiercache.errors import DatasetError

_LINES = {"jsonl", "text"}


def diagnosed(job: Indexing, info: ObjectInfo, format: str, problem: str, is_whole: bool = True) -> str:
    """The problem to give `Indexing.damaged` for an object that failed to be indexed, as a whole or in parts.

    If the object is plainly of another format and is not named like this one, the user's choice is wrong.
    That raises, whatever `on_error` says.
    """
    url, (head,) = without_query(info.url), job.read([(info, 0, magics.HEAD_BYTES)], exact=True)
    named, seen = registry.by_name(url.rpartition("/")[2]), magics.format_of(head)
    is_named_so = registry.is_named_like(format, url.rpartition("/")[2]) or {named, format} <= _LINES
    if seen == format or ". To read it, " in problem:
        return problem
    if is_named_so:
        return f"{problem}. To read it, open it as the {seen} data that it is" if seen else problem
    if other := seen or (named if is_whole and named != "tokens" else None):
        remedy = f'pass format="{other}"' if other in registry.NAMES else "name only the objects of that format"
        raise DatasetError(f"{url} holds {other} data, not {format}: {remedy}")
    if is_whole and not magics.codec_of(head):
        return f"{problem}. To read it, check that its format is {format}, and if so mend it"
    return problem
