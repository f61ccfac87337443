"""Seeded random cases against plain models."""

import itertools
import mmap
import random

import numpy as np
import pytest

from tiercache._base import arrayfile
from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectInfo, digests_of
from tiercache._base.ranges import Ranges, ints
from tiercache._client.sinks import Flat, Slices
from tiercache._protocol import framing, messages
from tiercache._tiers.extents import EXTENT, ExtentMap, make_keys
from tiercache.errors import ConfigError, DatasetError


@pytest.fixture(params=range(3))
def rng(request):
    return random.Random(request.param)


def some_ranges(rng, base=0):
    triples = [(rng.randrange(3), base + rng.randrange(300), rng.randint(1, 40)) for _ in range(rng.randint(1, 12))]
    return Ranges.of(*zip(*triples, strict=True))


def rows_of(ranges):
    columns = (ranges.rows, ranges.offsets, ranges.lengths, ranges.tags)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def bytes_of(ranges):
    """Every byte, with its range's tag."""
    return [(tag, row, at) for row, offset, length, tag in rows_of(ranges) for at in range(offset, offset + length)]


def test_coalescing(rng):
    for _ in range(150):
        ranges, gap, merged = some_ranges(rng, rng.choice([0, 2**32 - 150])), rng.choice([0, 1, 30]), []
        for row, offset, length, tag in sorted(rows_of(ranges)):
            if merged and merged[-1][0] == row and offset <= merged[-1][2] + gap:
                merged[-1][2] = max(merged[-1][2], offset + length)
                merged[-1][3].append(tag)
            else:
                merged.append([row, offset, offset + length, [tag]])
        merged.sort(key=lambda entry: min(entry[3]))
        assert rows_of(ranges.coalesced(gap)) == [(row, at, end - at, max(tags)) for row, at, end, tags in merged]


def test_cutting(rng):
    for _ in range(150):
        ranges, limit = some_ranges(rng), rng.randint(1, 45)
        parts = ranges.cut(limit)
        assert bytes_of(parts) == bytes_of(ranges)
        assert 0 < parts.lengths.min() <= parts.lengths.max() <= limit


def test_subtracting(rng):
    for _ in range(150):
        ranges = some_ranges(rng)
        parts = ranges.cut(rng.randint(1, 20))
        pieces = parts[ints(rng.sample(range(len(parts)), rng.randint(0, len(parts))))]
        assert sorted(bytes_of(ranges.without(pieces.tags, pieces)) + bytes_of(pieces)) == sorted(bytes_of(ranges))


@pytest.mark.slow
@pytest.mark.parametrize("in_python", [False, True])
def test_the_extent_map_agrees_with_a_dict(rng, monkeypatch, in_python):
    if in_python:
        monkeypatch.setattr("tiercache._native.compiled", None)
    stride, generations, next_serial = 1 << 20, np.arange(1, 7, dtype=np.uint32), itertools.count(7)
    extents, digests, base = ExtentMap(generations, stride), digests_of(["a", "b", "c"]), rng.choice([0, 2**32 - 150])
    model, fill = {}, 0  # (row, byte) -> (address, the start of its extent)
    for _ in range(400):
        ranges, action = some_ranges(rng, base).coalesced(), rng.random()
        found = extents.find(digests[ranges.rows], ranges)
        addresses = [
            at for start, n in zip(found.addresses, found.pieces.lengths, strict=True) for at in range(start, start + n)
        ]
        held = dict(zip(bytes_of(found.pieces), addresses, strict=True))
        assert held == {byte: model[byte[1:]][0] for byte in bytes_of(ranges) if byte[1:] in model}
        assert sorted(bytes_of(found.holes) + bytes_of(found.pieces)) == sorted(bytes_of(ranges))
        if action < 0.5:
            records = []
            for row, offset, length, _ in rows_of(found.holes):
                slot = rng.randrange(len(generations))
                address, fill = slot * stride + fill, fill + length
                records.append((address, length, generations[slot], 0, 0))
                model |= {(row, offset + n): (address + n, offset) for n in range(length)}
            extents.insert(make_keys(digests[found.holes.rows], found.holes.offsets), np.array(records, EXTENT))
        elif action < 0.7:
            slot = rng.randrange(len(generations))
            generations[slot] = next(next_serial)
            model = {byte: place for byte, place in model.items() if place[0] // stride != slot}
        elif action < 0.9 and model:
            (row, _), (_, start) = rng.choice(sorted(model.items()))
            extents.discard(make_keys(digests[[row]], ints([start])))
            model = {byte: place for byte, place in model.items() if (byte[0], place[1]) != (row, start)}
        else:
            extents.compact()


def test_sinks_take_pieces_in_any_order(rng):
    arena = mmap.mmap(-1, 4096)
    for _ in range(100):
        width = rng.randint(1, 30)
        lengths = ints([width] * 12 if rng.random() < 0.5 else [rng.randrange(30) for _ in range(rng.randint(1, 12))])
        edges = [0, *lengths.cumsum().tolist()]
        truth = rng.randbytes(edges[-1])
        cuts = sorted({*edges, *(rng.randint(0, len(truth)) for _ in range(rng.randrange(6)))})
        pieces = list(itertools.pairwise(cuts))
        rng.shuffle(pieces)
        into = bytearray(len(truth))
        sinks = [Slices(), Flat(), Flat(memoryview(into))]
        for sink in sinks:
            sink.start(lengths)
        while pieces:
            part, pieces = pieces[: (count := rng.randint(1, len(pieces)))], pieces[count:]
            arena[:] = rng.randbytes(4096)
            addresses = [32 * slot for slot in rng.sample(range(128), len(part))]
            for (start, end), address in zip(part, addresses, strict=True):
                arena[address : address + end - start] = truth[start:end]
            starts, ends = ints(part).T
            for sink in sinks:
                sink.take(arena, starts, ints(addresses), ends - starts)
        assert sinks[0].result() == [truth[start:end] for start, end in itertools.pairwise(edges)]
        assert sinks[1].result().tobytes() == into == truth


MESSAGES = [
    messages.Hello(1, Identity({"A": "b"}), "job"),
    messages.Read(messages.Target(bytes(24), objects=[ObjectInfo("s3://b/é", 5, "v")]), step=3),
    messages.Release(),
    messages.Waited(1.5, {"store": 0.5}),
]


def damaged(raw, rng):
    raw = bytearray(raw)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(raw))
        raw[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.randbytes(rng.choice([0, 1, 1, 1, 8]))
    return bytes(raw)


def test_frames_arrive_in_any_pieces(rng):
    stream, frames, received = b"".join(map(framing.frame, MESSAGES)), framing.Frames(messages.REQUESTS), []
    while stream:
        count = rng.randint(1, 20)
        received += frames.feed(stream[:count])
        stream = stream[count:]
    assert received == [(message, False) for message in MESSAGES]


def test_damaged_frames_raise_one_known_error(rng):
    refused = 0
    for _ in range(1000):
        try:
            list(framing.Frames(messages.REQUESTS).feed(damaged(b"".join(map(framing.frame, MESSAGES)), rng)))
        except messages.ProtocolError:
            refused += 1
    assert refused > 500


def test_a_message_over_the_limit_is_refused_before_it_is_sent():
    with pytest.raises(ConfigError, match="64 MiB"):
        framing.frame(messages.Read(messages.Target(bytes(framing.MAX_FRAME_BYTES))))


def test_a_damaged_array_file_is_never_misread(rng):
    raw = bytes(arrayfile.ArrayFile.build({"n": 1}, {"a": np.arange(20), "b": np.ones((2, 3), np.uint8)}).data)
    assert arrayfile.decode(memoryview(raw), "file")[2]["a"].tolist() == list(range(20))
    for wrong in {*(damaged(raw, rng) for _ in range(500)), *(raw[:end] for end in range(len(raw)))} - {raw}:
        with pytest.raises(DatasetError, match="my-file"):
            arrayfile.decode(memoryview(wrong), "my-file")
