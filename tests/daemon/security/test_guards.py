"""Guards that need no second user."""

import contextlib
import ctypes
import mmap
import os

import pytest

from tests.helpers import stored_bytes
from tiercache._base.identity import Identity
from tiercache._origins.registry import Stores
from tiercache._protocol import framing, messages, sockets


@contextlib.contextmanager
def _arena(node):
    """The descriptor that every client is given, and its size."""
    with node.connect().client.connector.dial() as connection:
        connection.sendall(framing.frame(messages.Hello(messages.VERSION)))
        _, (fd,) = sockets.receive(connection, memoryview(bytearray(4096)))
    with open(fd, "rb", buffering=0):
        yield fd, os.fstat(fd).st_size


def test_a_client_cannot_write_the_arena(node):
    with _arena(node) as (fd, size), open(f"/proc/self/fd/{fd}", "r+b", buffering=0) as reopened:
        for handle in (fd, reopened.fileno()):
            with pytest.raises(PermissionError):
                os.pwrite(handle, b"x", 0)
            with pytest.raises(PermissionError):
                mmap.mmap(handle, size, prot=mmap.PROT_READ | mmap.PROT_WRITE)
            for other in (0, size + 1):
                with pytest.raises(PermissionError):
                    os.ftruncate(handle, other)
        libc, page = ctypes.CDLL(None), ctypes.c_size_t(mmap.PAGESIZE)
        libc.mmap.restype = ctypes.c_void_p
        address = ctypes.c_void_p(libc.mmap(None, page, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0)))
        assert libc.mprotect(address, page, mmap.PROT_READ | mmap.PROT_WRITE) == -1
        assert libc.munmap(address, page) == 0


def test_evicting_all_leaves_no_byte_in_ram_or_on_disk(make_node, store, prefix, cli):
    node, mark = make_node(ram_limit="1MiB"), os.urandom(16)
    store.put_many({f"{prefix}{number}": mark * 8192 for number in range(24)})  # three times the RAM tier
    cache = node.connect()
    for info in cache.list(prefix):
        cache.read(info.url)
    cache.client.verify()  # which flushes

    def found():
        return mark in os.pread(fd, size, 0), mark in stored_bytes(node)

    with _arena(node) as (fd, size):
        assert found() == (True, True)
        assert cli("evict", "--all").code == 0
        assert found() == (False, False)


@pytest.mark.parametrize(
    ("root", "is_lent"),
    [
        ("s3://bucket", True),
        ("gs://bucket", True),
        ("az://container", True),
        ("abfss://container@ours.dfs.core.windows.net", True),
        ("abfss://container@theirs.dfs.core.windows.net", False),
        ("abfss://container@ours.dfs.core.chinacloudapi.cn", False),
        ("s3://arn:aws:s3:us-east-1:123456789012:accesspoint:theirs", False),
        ("https://example.invalid", False),
        ("file://", False),
        ("sftp://example.invalid", False),
    ],
)
def test_the_daemon_lends_its_credentials_only_where_it_chose_the_endpoint(root, is_lent):
    assert Stores(Identity({"AZURE_STORAGE_ACCOUNT_NAME": "ours"})).may_share(root) is is_lent


def test_no_path_or_profile_of_a_guests_reaches_the_daemons_origins():
    names = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NETRC", "HOME", "PATH", "AWS_CONFIG_FILE", "FSSPEC_CONFIG_DIR"
    given = Identity(dict.fromkeys(names, "/path") | {"https_proxy": "proxy"}, "profile")
    assert given.as_guest() == Identity({"https_proxy": "proxy"})
