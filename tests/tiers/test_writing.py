"""Runs of bytes reach their files whole, whether through the page cache or past it."""

import errno
import fcntl
import os

import pytest

from tests.samples import payload
from tiercache._base.units import KIB, MIB
from tiercache._tiers.writing import Writer

# Neighbours share pages, and come out of order.
RUNS = [(300_001, 5 * MIB + 77), (0, 300_001), (6 * MIB, 512 * KIB), (300_001 + 5 * MIB + 77, 10)]


def written(path, may_wait=True):
    """Whether the file has every run, when each is written as many buffers."""
    writer, expected = Writer(), bytearray(6 * MIB + 512 * KIB)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT)
    for position, size in RUNS:
        expected[position : position + size] = data = payload(position, size)
        writer.write(fd, [memoryview(data)[at : at + 3001] for at in range(0, size, 3001)], position, may_wait)
    os.close(fd)
    return path.read_bytes() == expected


@pytest.fixture
def direct_sizes(monkeypatch):
    sizes, pwritev = [], os.pwritev

    def watched(fd, buffers, position):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            sizes.append(sum(map(len, buffers)))
        return pwritev(fd, buffers, position)

    monkeypatch.setattr(os, "pwritev", watched)
    return sizes


def test_long_runs_go_past_the_page_cache(tmp_path, direct_sizes):
    try:
        os.close(os.open(tmp_path / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this filesystem has no direct writes")
    assert written(tmp_path / "file")
    assert sum(direct_sizes) > 0.99 * sum(size for _, size in RUNS)


def test_a_writer_that_may_not_wait_uses_the_page_cache(tmp_path, direct_sizes):
    assert written(tmp_path / "file", may_wait=False)
    assert not direct_sizes


@pytest.mark.parametrize("fault", ["refused", "short"])
def test_a_filesystem_that_refuses_or_writes_only_part_loses_nothing(tmp_path, monkeypatch, fault):
    pwritev = os.pwritev

    def faulty(fd, buffers, position):
        if fault == "refused" and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwritev(fd, [*buffers[:-1][:99], buffers[:100][-1][: 64 * KIB]], position)

    monkeypatch.setattr(os, "pwritev", faulty)
    assert written(tmp_path / "file")
