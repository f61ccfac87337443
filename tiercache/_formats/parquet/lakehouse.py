"""Finding the Delta, Iceberg and Hudi tables that some objects belong to.

The folder of such a table also holds files that were deleted from it, so only its log tells which files are its rows.
Files that the user names one by one are read as they are, which is how any table's own library can choose them.
"""

import contextlib
import re
from collections import Counter

from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.urls import split_url
from tiercache._client.finding import FoundObjects
from tiercache._formats.base import Indexing
from tiercache.errors import AccessError, DatasetError, NotFoundError

DELTA_LOG = "_delta_log/"
_ICEBERG_METADATA = "metadata/"
_HUDI_PROPERTIES = ".hoodie/hoodie.properties"

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(rf"(\d{{20}})\.checkpoint(?:\.\d{{10}}\.(\d{{10}})|\.{_UUID})?\.(?:parquet|json)")
_ICEBERG_VERSION = re.compile(r"(?:v\d+|\d+-[\w-]+)(?:\.gz)?\.metadata\.json(?:\.gz)?")
_ICEBERG_FILE = re.compile(_UUID)
_HUDI_FILE = re.compile(r"_\d+-\d+-\d+_\d{14,17}\.parquet$")
_PARTITION_FOLDERS = re.compile(r"(?<=/)(?:[^/=]+=[^/]*/)+$")

_ICEBERG_REFUSAL = (
    "{} is an Iceberg table, whose folder also holds files that were deleted from it. Pass the list of its live files "
    "from pyiceberg instead: tasks = list(table.scan().plan_files()); assert not any(task.delete_files for task in "
    'tasks); tiercache.dataset([task.file.file_path for task in tasks], format="parquet"). See docs/tables.md'
)
_HUDI_REFUSAL = (
    "{} is a Hudi table, whose folder also holds older versions of its files. Export a snapshot as plain Parquet "
    "files and open those, or for a copy-on-write table, pass the list of its latest base files. See docs/tables.md"
)


def _part(listing: ObjectTable, prefix: str) -> dict[str, ObjectInfo]:
    return {listing.urls[row][len(prefix) :]: listing[row] for row in listing.under(prefix)}


def is_table(found: FoundObjects) -> bool:
    """Whether the user named the folder of a table, whatever else its files look like."""
    objects, root = found.objects, found.root
    if objects.under(root + DELTA_LOG) or objects.find(root + _HUDI_PROPERTIES):
        return True
    folder = root + _ICEBERG_METADATA
    return any(_ICEBERG_VERSION.fullmatch(objects.urls[row][len(folder) :]) for row in objects.under(folder))


def _under(job: Indexing, prefix: str, may_list: bool) -> dict[str, ObjectInfo]:
    """The objects under a prefix, by the rest of their names. The listings at hand serve if they include it."""
    for listed, listing in job.found.listings.items():
        if prefix.startswith(listed):
            return _part(listing, prefix)
    if may_list:
        with contextlib.suppress(NotFoundError, AccessError):
            return _part(job.client.listing(prefix), prefix)
    return {}


def _present_log(log: dict[str, ObjectInfo]) -> list[ObjectInfo]:
    """The files of a Delta log that give its present version: the last whole checkpoint, and the commits from there."""
    checkpoints = [match for name in log if (match := _CHECKPOINT.fullmatch(name)) and log[name].size]
    parts = Counter((match[1], match[2]) for match in checkpoints)
    whole = [match for match in checkpoints if parts[match[1], match[2]] >= int(match[2] or 1)]
    start = max((match[1] for match in whole), default="")
    names = [match[0] for match in whole if match[1] == start]
    names += [name for name in log if _COMMIT.fullmatch(name) and name >= start]
    return [log[name] for name in names + [name for name in log if names and name.startswith("_sidecars/")]]


def delta_logs(job: Indexing) -> list[ObjectInfo]:
    """The present logs of the Delta tables that the found objects lie in. Other kinds of table are refused.

    A prefix of plain files costs no request. One that ends in partition folders costs a listing above those.
    """
    found, examples = job.found, dict[str, str]()
    for url in found.objects.urls:
        if url not in found.named:
            examples[url[: url.rfind("/") + 1]] = url
    # Each folder that could be a table's, and whether the store is worth asking for a log of each kind there.
    candidates: dict[str, set[str]] = {}
    for folder, url in {_PARTITION_FOLDERS.sub("", folder): url for folder, url in examples.items()}.items():
        top, name = len(split_url(url)[0]), url.rpartition("/")[2]
        for end in (at + 1 for at in range(top, len(folder)) if folder[at] == "/"):
            likely = {
                DELTA_LOG: end == len(folder),
                _ICEBERG_METADATA: folder.startswith("data/", end) and _ICEBERG_FILE.search(name),
                _HUDI_PROPERTIES: _HUDI_FILE.search(name),
            }
            candidates.setdefault(folder[:end], set()).update(marker for marker in likely if likely[marker])
    logs = []
    for folder, asked in sorted(candidates.items()):
        if log := _present_log(_under(job, folder + DELTA_LOG, DELTA_LOG in asked)):
            logs += log
        elif any(map(_ICEBERG_VERSION.fullmatch, _under(job, folder + _ICEBERG_METADATA, _ICEBERG_METADATA in asked))):
            raise DatasetError(_ICEBERG_REFUSAL.format(folder))
        elif _under(job, folder + _HUDI_PROPERTIES, _HUDI_PROPERTIES in asked):
            raise DatasetError(_HUDI_REFUSAL.format(folder))
    return logs
