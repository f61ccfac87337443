"""A new format, store or decoder is one module and one registry line, as CONTRIBUTING.md says.

The three examples are added in just that way to a copy of the package, which one program then uses with a real daemon.
"""

import email.utils
import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tiercache
from benchmarks.node import Node

HERE = Path(__file__).parent
# The example, its package, the registry, the line after which it is registered, and the line that does so.
ADDITIONS = [
    ("fasta.py", "_formats", "_formats/registry.py", "FORMATS = {", '"fasta": Entry("fasta:Fasta", "fasta|fa"),'),
    (
        *("depot.py", "_origins", "_base/stores.py", "STORES = ("),
        'StoreKind(("depot",), "depot:DepotOrigin", ("DEPOT_",), "DEPOT_ENDPOINT"),',
    ),
    (
        *("hexadecimal.py", "_decoders", "decoders.py", "from tiercache._decoders.example import Example"),
        "from tiercache._decoders.hexadecimal import Hex",
    ),
]
FILES = {
    "genes/a.fasta": b">one\nACGT\nAC\n>two\nGG\n",
    "genes/b.fa": b">three\nTTT\n",
    "hex/0.hex": b"00ff",
    "hex/1.hex": b"0a0b",
    "large/0": bytes(range(256)) * 4000,
}
SAMPLES = [["one", "ACGTAC"], ["two", "GG"], ["three", "TTT"]]


def extended_package(folder):
    package = shutil.copytree(Path(tiercache.__file__).parent, folder / "tiercache")
    for example, place, registry, anchor, line in ADDITIONS:
        shutil.copy(HERE / "examples" / example, package / place)
        before, after = (package / registry).read_text().split(f"\n{anchor}\n")
        (package / registry).write_text(f"{before}\n{anchor}\n{line}\n{after}")


def fill_bucket(folder):
    catalog = []
    for key, data in FILES.items():
        (path := folder / key).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        catalog.append([key, len(data), email.utils.formatdate(path.stat().st_mtime, usegmt=True)])
    (folder / "catalog.json").write_text(json.dumps(catalog))


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """What `use.py` saw."""
    folder = tmp_path_factory.mktemp("extending")
    extended_package(folder)
    fill_bucket(folder / "bucket")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        Node(folder / "node", fetch_processes=1) as node,
    ):
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        variables = node.environment() | {
            "DEPOT_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        }
        command = [sys.executable, HERE / "use.py"]
        result = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_new_format_is_detected_loaded_saved_warmed_estimated_and_indexed(used):
    for way in ("loaded", "saved", "indexed", "merged"):
        assert used[way] == SAMPLES, way
    size_bytes = len(FILES["genes/a.fasta"] + FILES["genes/b.fa"])
    assert (used["before"]["cached_bytes"], used["before"]["total_bytes"]) == (0, size_bytes)
    assert used["warmed"]["cached_bytes"] == size_bytes
    assert used["estimate"]["samples"] == len(SAMPLES)
    assert 'pass format="fasta"' in used["wrong_format"]


@pytest.mark.slow
def test_a_new_store_is_listed_and_read_through_a_fetch_worker_with_the_clients_variables(used):
    assert used["keys"] == ["0.hex", "1.hex"]
    assert used["large"] == FILES["large/0"].hex()
    assert used["worker_bytes"] >= len(FILES["large/0"])
    assert "DEPOT_ENDPOINT" not in used["daemon_variables"]
    assert "changed in the store" in used["changed"]


def test_a_new_decoder_is_batched_by_a_loader_and_names_the_right_one_for_other_files(used):
    assert used["decoded"] == [[0, 255], [10, 11]]
    assert "it is a PNG image" in used["wrong_decoder"]
    assert "use decoders.Image()" in used["wrong_decoder"]
