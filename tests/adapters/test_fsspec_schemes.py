"""Which URLs work in a new process, and with which stores."""

import runpy
import subprocess
import sys

import fsspec
import pytest

from tests.origins import fakes
from tiercache_adapters import _fsspec_schemes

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


def test_without_s3fs_both_forms_need_no_import_and_plain_urls_fail_until_it_is_installed(url, tmp_path):
    (tmp_path / "s3fs.py").write_text(S3FS)
    reads = (READ.format(form) for form in (f"tiercache::{url}", f"tiercache://{url.replace('://', '/')}"))
    program = f"""{NO_S3FS}{"; ".join(reads)}
try:
    fsspec.open({url!r})
except ImportError as error:
    print(error, file=sys.stderr)
del sys.modules["s3fs"]
print(type(fsspec.filesystem("s3")).__module__, fsspec.get_filesystem_class("s3").__module__)
"""
    output, errors = run(program, tmp_path)
    assert output == ["hello", "hello", "s3fs", "s3fs"]
    assert errors.startswith("Install s3fs")


def test_with_s3fs_plain_urls_get_its_own_class_and_load_nothing_of_tiercache(url, tmp_path):
    (tmp_path / "s3fs.py").write_text(S3FS)
    program = f"""import fsspec, s3fs, sys
print(*(fsspec.get_filesystem_class(s) is s3fs.S3FileSystem for s in ("s3", "s3a")), "tiercache" in sys.modules)
{READ.format(f"tiercache::{url}")}
"""
    assert run(program, tmp_path)[0] == ["True", "True", "False", "hello"]


def test_another_packages_entry_point_keeps_its_scheme(tmp_path):
    (tmp_path / "other.py").write_text(S3FS)
    (tmp_path / "other-1.dist-info").mkdir()
    (tmp_path / "other-1.dist-info/entry_points.txt").write_text("[fsspec.specs]\ns3 = other.S3FileSystem\n")
    # Last on the path, where fsspec prefers our entry point to it.
    program = f"import sys; sys.path.append({str(tmp_path)!r}); import fsspec; print(type(fsspec.filesystem('s3')))"
    assert run(program)[0] == ["<class", "'other.S3FileSystem'>"]


def test_the_schemes_classes_are_fsspecs_own_defaults():
    defaults = runpy.run_path(sys.modules["fsspec.registry"].__file__)["known_implementations"]
    for scheme, name in _fsspec_schemes._CLASSES.items():
        assert defaults["abfs" if scheme == "abfss" else scheme]["class"] == name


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
