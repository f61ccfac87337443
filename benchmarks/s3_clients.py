"""Seven real S3 clients. Each lists a prefix with one Parquet table in it, and prints the sum of its numbers."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

PROGRAMS = ("aws", "s5cmd", "rclone", "duckdb")
LIBRARIES = ("boto3", "polars", "pyarrow")

_SCRIPTS = {
    "boto3": """
import boto3
bucket = boto3.resource("s3").Bucket(url.split("/")[2])
for number, row in enumerate(bucket.objects.filter(Prefix=url.split("/", 3)[3])):
    bucket.download_file(row.key, f"{folder}/{number}.parquet")""",
    "polars": """
import polars
print(polars.scan_parquet(url + "**/*.parquet").select(polars.col("n").sum()).collect().item())""",
    "pyarrow": """
import pyarrow.parquet
print(pyarrow.parquet.read_table(url)["n"].to_numpy().sum())""",
}


def table():
    """The table's files by key, and its sum. One file is large enough for the clients to download it in parts."""
    files, total = {}, 0
    for key, rows in (("day=1/a b+c.parquet", 2_500_000), ("day=2/é.parquet", 1000)):
        numbers, file = np.random.default_rng(rows).integers(0, 1 << 40, rows), pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(pyarrow.table({"n": numbers}), file, use_dictionary=False, compression="none")
        files[key], total = file.getvalue().to_pybytes(), total + int(numbers.sum())
    return files, total


def command(client, url, folder):
    """A client that downloads puts the files in `folder`, and prints nothing."""
    if client in _SCRIPTS:
        return [sys.executable, "-c", f"url, folder = {url!r}, {str(folder)!r}{_SCRIPTS[client]}"]
    if client == "duckdb":
        httpfs = next(Path(shutil.which("duckdb")).parents[1].glob("duckdb/extensions/*/*/httpfs.duckdb_extension"))
        offline = f"SET autoinstall_known_extensions=false; SET autoload_known_extensions=false; LOAD '{httpfs}';"
        return ["duckdb", "-unsigned", "-csv", "-noheader", "-c", f"{offline} SELECT sum(n) FROM '{url}*/*.parquet'"]
    return {
        "aws": ["aws", "s3", "sync", "--only-show-errors", url, folder],
        "s5cmd": ["s5cmd", "--log", "error", "cp", f"{url}*", f"{folder}/"],
        "rclone": ["rclone", "copy", f"tiercache:{url[5:]}", folder],
    }[client]


def sum_read(node, client, url, folder):
    """Run a client under `tiercache run`, and return the sum of the numbers that it got."""
    folder.mkdir()
    result = node.run("run", "--", *command(client, url, folder))
    assert result.returncode == 0, result.stdout + result.stderr
    tables = map(pyarrow.parquet.ParquetFile, folder.rglob("*.parquet"))
    return int(result.stdout or 0) + sum(int(file.read()["n"].to_numpy().sum()) for file in tables)
