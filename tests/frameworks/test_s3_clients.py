"""Polars through the gateway, and DuckDB through fsspec beside a real s3fs."""

import subprocess
import sys

import pytest

from benchmarks import s3_clients
from tests.gateway.test_clients import check_twice
from tests.origins.servers import program

BESIDE_S3FS = """
import sys, duckdb, fsspec, s3fs
url, key = sys.argv[1:]
ours, theirs = fsspec.filesystem("tiercache"), fsspec.filesystem("s3")
assert type(theirs) is s3fs.S3FileSystem
assert ours.modified(url + key) == theirs.modified(url + key)
with fsspec.open(f"tiercache::{url}{key}") as file:
    assert file.read() == theirs.cat_file(url + key)
database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
database.register_filesystem(ours)
print(database.sql(f"SELECT sum(n) FROM read_parquet('tiercache://s3/{url[5:]}*/*.parquet')").fetchall()[0][0])
"""


def test_polars_needs_no_get_the_second_time(node, store, prefix, tmp_path):
    pytest.importorskip("polars")
    check_twice("polars", node, store, prefix, tmp_path)


def test_duckdb_reads_through_fsspec_beside_s3fs(node, store, prefix):
    pytest.importorskip("duckdb")
    files, total = s3_clients.table()
    store.put_many({prefix + key: data for key, data in files.items()})
    command = [program("WITH_S3FS_BINARY", "with-s3fs"), sys.executable, "-c", BESIDE_S3FS, prefix, max(files)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == f"{total}\n", result.stderr
