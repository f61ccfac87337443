"""The present version of a Delta table: its schema, its live files and their partition values.

The log is read through the cache, so the job's credentials, endpoint and ledger apply.
deltalake sees only a local copy of it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tiercache._base.extras import require
from tiercache._base.objects import ObjectInfo
from tiercache._base.units import MIB
from tiercache._base.urls import is_url
from tiercache._formats.arrow.schema import Fields
from tiercache._formats.arrow.types import pa
from tiercache._formats.base import Indexing
from tiercache._formats.parquet import delta_replay
from tiercache._formats.parquet.lakehouse import DELTA_LOG
from tiercache.errors import DatasetError

_PIECE_BYTES = MIB
# Deletion vectors and column mapping are refused where the table uses them, not where it only may.
_READABLE_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "typeWidening-preview"),
    *("variantType", "variantType-preview", "deletionVectors", "columnMapping"),
}
_RECIPE = (
    "Copy its rows to plain Parquet files, and open those: rows = pyarrow.RecordBatchReader.from_stream("
    'deltalake.DeltaTable(url).scan()); pyarrow.dataset.write_dataset(rows, new_url, format="parquet")'
)


@dataclass
class Snapshot:
    """One version of a Delta table. `files` has each live file's partition values, by its URL."""

    folder: str
    fields: Fields
    partition_columns: list[str]
    files: dict[str, dict[str, Any]]


def snapshots(job: Indexing) -> list[Snapshot]:
    """The tables whose logs are the job's side files."""
    logs = defaultdict(list)
    for info in job.side_files:
        logs[info.url[: info.url.rindex("/" + DELTA_LOG) + 1]].append(info)
    return [_snapshot(job, folder, _replayed(job, folder, log)) for folder, log in logs.items()]


def _replayed(job: Indexing, folder: str, log: list[ObjectInfo]) -> Any:
    require("deltalake", "delta")
    pieces = [(info, offset, _PIECE_BYTES) for info in log for offset in range(0, max(1, info.size), _PIECE_BYTES)]
    with tempfile.TemporaryDirectory(prefix="tiercache-delta-") as copy:
        Path(copy, DELTA_LOG, "_sidecars").mkdir(parents=True)
        for (info, _, _), data in zip(pieces, job.read_in_turns(pieces), strict=True):
            with Path(copy, info.url[len(folder) :]).open("ab") as file:
                file.write(data)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, "-P", delta_replay.__file__, copy]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            cause = result.stderr.strip().replace(f"file://{copy}/", folder).replace(f"{copy}/", folder)[-500:]
            raise DatasetError(
                f"cannot read the log of the Delta table {folder} ({cause}). Mend the log, or if it uses a newer "
                "feature, upgrade deltalake or export the table's rows as plain Parquet files"
            )
        return pa.ipc.open_stream(Path(copy, "live.arrow").read_bytes()).read_all()


def _snapshot(job: Indexing, folder: str, live: Any) -> Snapshot:
    facts, files = live.schema.metadata, {}
    unapplied = {f"the feature {name}" for name in {*json.loads(facts[b"reader_features"])} - _READABLE_FEATURES}
    if facts[b"column_mapping"].lower() != b"none":
        unapplied.add("column mapping (columnMapping)")
    for file in live.to_pylist():
        path = unquote(file["path"])
        is_absolute = is_url(file["path"]) or path.startswith(("/", "file:/"))
        if is_absolute and not path.startswith(folder):
            unapplied.add("files outside its folder, as a shallow clone does")
        if (file.get("deletion_vector") or {}).get("storageType"):
            unapplied.add("deletion vectors (deletionVectors)")
        files[path if is_absolute else folder + path] = file.get("partition") or {}
    if unapplied:
        uses = " and ".join(sorted(unapplied))
        raise DatasetError(f"the Delta table {folder} uses {uses}, which tiercache does not apply. {_RECIPE}")
    listed = tuple(job.found.listings)
    for url in files:
        if url.startswith(listed) and not job.found.neighbour(url):
            job.damaged(f"the Delta table {folder} lacks its live file {url} (if it is being written, open it again)")
    fields = [(field.name, field.type) for field in pa.ipc.read_schema(pa.py_buffer(facts[b"schema"]))]
    return Snapshot(folder, fields, json.loads(facts[b"partition_columns"]), files)
