"""Which URLs work in a new process, and with which stores."""

import subprocess
import sys

import fsspec
import pytest

import tiercache_adapters.fsspec  # noqa: F401
from tests.stores import fakes

READ = "import fsspec; print(fsspec.open({!r}, 'rt').open().read())"
NO_S3FS = "import sys; sys.modules['s3fs'] = None\n"
S3FS = """
import fsspec
__version__ = "2026.1.0"
class S3FileSystem(fsspec.AbstractFileSystem):
    protocol = ("s3", "s3a")
"""


def run(program, folder=None):
    result = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, check=False)
    return result.stdout.split(), result.stderr


@pytest.fixture
def url(store, node, prefix):
    store.put(prefix + "a", b"hello")
    return prefix + "a"


def test_without_s3fs_the_plain_form_needs_no_import(url):
    program = READ.format(f"tiercache://{url.replace('://', '/')}") + "\n" + READ.format(f"tiercache::{url}")
    output, errors = run(NO_S3FS + program + "\nfsspec.filesystem('s3')")
    assert output == ["hello", "hello"]
    assert "ImportError: Install s3fs" in errors


def test_with_s3fs_the_chained_form_needs_no_import_and_s3fs_keeps_its_scheme(url, tmp_path):
    (tmp_path / "s3fs.py").write_text(S3FS)
    program = (
        READ.format(f"tiercache::{url}") + "; print(*(type(fsspec.filesystem(s)).__module__ for s in ('s3', 's3a')))"
    )
    assert run(program, tmp_path)[0] == ["hello", "s3fs", "s3fs"]


def test_gcs(node, monkeypatch):
    with fakes.Server(bucket := fakes.Gcs()) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        bucket.put("folder/a", b"hello")
        with fsspec.open_files("tiercache::gs://data/folder/*") as (file,):
            assert file.read() == b"hello"


def test_http(node):
    with fakes.Server(site := fakes.Site()) as server:
        site.put("folder/a", b"hello")
        fs, path = fsspec.url_to_fs(f"tiercache::{server.url}/folder/a")
        assert (fs.cat(path), fs.size(path), fs.exists(path + "b")) == (b"hello", 5, False)


def test_files(node, tmp_path):
    (tmp_path / "a").write_bytes(b"hello")
    for start in ("tiercache::file://", "tiercache://file/"):
        with fsspec.open_files(f"{start}{tmp_path}/*") as (file,):
            assert file.read() == b"hello"
