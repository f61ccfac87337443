"""Real S3 clients under `tiercache run`. Polars is in `tests/frameworks`."""

import os
import shutil
import subprocess

import pytest

from tests.origins.servers import program

pytest.importorskip("pyarrow")
from benchmarks import s3_clients

pytestmark = pytest.mark.slow


def check_twice(client, node, store, prefix, tmp_path):
    files, total = s3_clients.table()
    store.put_many({prefix + key: data for key, data in files.items()})
    assert s3_clients.sum_read(node, client, prefix, tmp_path / "first") == total
    assert 0 < sum(row.sent_bytes for row in store.log() if row.operation == "get") <= sum(map(len, files.values()))
    store.clear_log()
    assert s3_clients.sum_read(node, client, prefix, tmp_path / "second") == total
    assert store.totals()["get"] == 0


@pytest.mark.parametrize("client", [*s3_clients.PROGRAMS, "boto3", "pyarrow"])
def test_a_second_run_needs_no_get(client, node, store, prefix, tmp_path):
    if client in s3_clients.PROGRAMS:
        program(f"{client.upper()}_BINARY", client)
    check_twice(client, node, store, prefix, tmp_path)


def test_rclone_mount(node, store, prefix, tmp_path):
    program("RCLONE_BINARY", "rclone")
    (mount := tmp_path / "mount").mkdir()
    probe = ["unshare", "-m", "mount", "-t", "tmpfs", "none", mount]
    if not (shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK)) or subprocess.call(probe):
        pytest.skip("there is no FUSE here, or no right to mount")
    store.put(f"{prefix}folder/one", data := os.urandom(5 << 20))
    script = 'rclone mount --read-only --daemon "tiercache:$0" "$1" && cp "$1/folder/one" "$2"; fusermount3 -u "$1"'
    for copy in (tmp_path / "first", tmp_path / "second"):
        result = node.run("run", "--", "unshare", "-m", "sh", "-c", script, prefix[5:], mount, copy)
        assert result.returncode == 0, result.stderr
        assert copy.read_bytes() == data
    assert sum(row.sent_bytes for row in store.log() if row.operation == "get") == len(data)
