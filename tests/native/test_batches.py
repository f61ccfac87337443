"""The C loops for whole batches give what the Python ones do, and refuse what lies outside their buffers."""

import errno
import itertools
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tiercache import _native
from tiercache._base.ranges import ints, starts_of
from tiercache._client.sinks import Flat, Slices
from tiercache._protocol import segments
from tiercache._tiers.extents import KEY, _Level

pytestmark = pytest.mark.skipif(not _native.compiled, reason="the C module is not built")
PAGE = segments.PAGE_BYTES


def in_both_ways(work):
    with mock.patch.object(_native, "compiled", None):
        expected = work()
    assert work() == expected
    return expected


def parts_of(data, rng):
    cuts = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(rng.randrange(4)))})
    return [memoryview(data[start:end]) for start, end in itertools.pairwise(cuts)]


def check_copies(rng):
    source, width = rng.randbytes(rng.choice([1, 100, 9000, 90_000])), rng.random()
    odd_share, count = rng.choice([0, 0.1, 0.4]), rng.randint(1, 30)
    lengths = ints([int(len(source) * (rng.random() if rng.random() < odd_share else width)) for _ in range(count)])
    addresses = ints(
        [rng.choice([0, len(source) - length, rng.randint(0, len(source) - length)]) for length in lengths]
    )
    expected = [source[start : start + length] for start, length in zip(addresses, lengths, strict=True)]
    order = ints(rng.sample(range(len(lengths)), len(lengths))) if rng.random() < 0.5 else np.arange(len(lengths))

    def copied():
        for sink in (sinks := (Slices(), Flat())):
            sink.start(lengths)
            sink.take(source, starts_of(lengths)[order], addresses[order], lengths[order])
        return sinks[0].result(), sinks[1].result().tobytes()

    assert in_both_ways(copied) == (expected, b"".join(expected))
    joined = bytearray(int(lengths.sum()))
    assert (_native.compiled.join_into(memoryview(joined), expected), joined) == (len(joined), b"".join(expected))


def check_reads(rng, folder):
    """Pieces of extents in more segments than stay open, of which some are damaged, cut, gone or no files."""
    sizes = [1, 240, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE]
    extents = [rng.randbytes(rng.choice([*sizes, rng.randrange(1, 4 * PAGE)])) for _ in range(rng.choice([1, 5, 50]))]
    keys, parts = [rng.randbytes(24) for _ in extents], [parts_of(data, rng) for data in extents]
    sums, fates = in_both_ways(lambda: segments.checksums_of(keys, parts)), []
    for generation, data in enumerate(extents):
        path, size = folder / f"{generation:08x}.segment", 8 * -(-len(data) // PAGE)
        stored, sums = b"pad" + data + sums[:size], sums[size:]
        fates.append(fate := rng.choice([None] * 6 + ["flipped", "cut", errno.ENOENT, errno.EISDIR]))
        if fate == errno.EISDIR:
            path.mkdir()
        elif fate != errno.ENOENT:
            path.write_bytes({"flipped": bytes(255 - byte for byte in stored), "cut": stored[:-size]}.get(fate, stored))
    chosen = [rng.randrange(len(extents)) for _ in range(rng.choice([1, 30, 200]))]
    skips = [rng.choice([0, rng.randrange(len(extents[at]))]) for at in chosen]
    pieces = [
        extents[at][skip:][: rng.choice([None, rng.randint(1, PAGE)])] for at, skip in zip(chosen, skips, strict=True)
    ]
    columns = chosen, [3] * len(chosen), [len(extents[at]) for at in chosen], skips, list(map(len, pieces))
    table, count = segments.table_of(np.array(keys, KEY)[chosen], *map(ints, columns)), rng.randint(1, len(chosen))
    outcomes = {"flipped": 0, "cut": 0, errno.ENOENT: errno.ENOENT, errno.EISDIR: errno.EISDIR}
    expected = [outcomes.get(fates[at], piece) for at, piece in zip(chosen[:count], pieces, strict=False)]
    fd, edges = os.open(folder, os.O_DIRECTORY), starts_of(ints(columns[-1][:count]))

    def read_in_place():
        values = segments.read_verified(fd, table, count, buffer := memoryview(bytearray(edges[-1])), edges[:-1])
        bounds = itertools.pairwise(edges)
        return [bytes(buffer[a:b]) if value == b"" else value for value, (a, b) in zip(values, bounds, strict=True)]

    assert in_both_ways(lambda: segments.read_verified(fd, table, count)) == in_both_ways(read_in_place) == expected
    os.close(fd)


def check_search(rng):
    """Keys that differ in any of their words, in bytes that are zero or would be negative."""
    places = rng.sample(range(24), 4)

    def keys(count):
        chosen = (rng.choice(b"\0\1\x7f\x80\xff") * (at in places) for _ in range(count) for at in range(24))
        return np.frombuffer(bytes(chosen), KEY)

    level, limits = _Level(np.sort(keys(rng.choice([0, 1, 2, 7, 64, 200])))), keys(rng.choice([0, 1, 16, 37]))
    expected = [sum(key <= limit for key in level.keys.tolist()) for limit in limits.tolist()]
    assert in_both_ways(lambda: level.after(limits).tolist()) == expected


def check_refusals():
    compiled, huge, one, room = _native.compiled, 2**63 - 1, ints([1]), bytearray(8)
    table = segments.table_of(np.zeros(1, KEY), one, one, ints([9]), one, ints([8]))

    def read(table=table, count=1, addresses=ints([0])):  # noqa: B008
        return compiled.read_pieces(segments._HASH_ADDRESS, -1, table, count, room, addresses)

    assert read() == [errno.EBADF]
    calls = [
        lambda: compiled.slices(room, one, ints([1, 1])),
        lambda: compiled.scatter(room, ints([]), room, one, one),
        lambda: compiled.count_keys(bytes(24), bytes(48), room),
        lambda: compiled.join_into(memoryview(room), [b"1234", b"56789"]),
        lambda: compiled.checksums(segments._HASH_ADDRESS, bytes(23), one, [room]),
        *(lambda n=n: compiled.checksums(segments._HASH_ADDRESS, bytes(24), ints([n]), [room]) for n in (-1, 2, huge)),
        *(lambda n=n: read(count=n) for n in (-1, 2)),
        *(lambda n=n: read(addresses=ints(n)) for n in ([-1], [1], [huge], [0, 0])),
    ]
    for start, length in ints([[[-1], [1]], [[1], [-1]], [[1], [8]], [[huge], [2]], [[2], [huge]]]):
        calls.append(lambda start=start, length=length: compiled.slices(room, start, length))
        calls.append(lambda start=start, length=length: compiled.scatter(room, start, bytes(9), one, length))
    for row, value in itertools.product((1, 2, 3, 4, 6, 7), (-1, huge)):
        (wrong := table.copy())[row] = value
        calls.append(lambda wrong=wrong: read(wrong))
    for call in calls:
        with pytest.raises(ValueError, match=r"outside|differ|fit|agree|not one of"):
            call()


def check_everything():
    rng, descriptors = random.Random(0), len(os.listdir("/proc/self/fd"))
    for _ in range(12):
        with tempfile.TemporaryDirectory() as folder:
            check_reads(rng, Path(folder))
        for _ in range(10):
            check_copies(rng)
            check_search(rng)
    check_refusals()
    return len(os.listdir("/proc/self/fd")) - descriptors


def test_c_and_python_agree_and_leave_no_file_open():
    assert segments._HASH_ADDRESS
    assert check_everything() <= 0


def test_the_loops_are_clean_under_the_sanitizers(sanitized):
    assert sanitized(check_everything) == "0"
