"""The arithmetic, with no store."""

import numpy as np
import pytest

from tiercache._base.ranges import ints
from tiercache._order.lengths import Lengths
from tiercache._order.packing import BestFit, Division, Joined, best_fit


def web_like(count):
    return Lengths(Lengths.part(ints(np.random.default_rng(0).lognormal(6.2, 1.1, count)) + 1))


def division_of(count, shard, source):
    shards, sources = (np.append(np.arange(0, count, step), count) for step in (shard, source or count))
    return Division(shards, np.diff(shards) * 2000, sources if source else None)


def best_fitted(lengths, seq_len, division):
    return BestFit(lengths, seq_len, BestFit.planned(lengths, seq_len, division, lambda _: None))


def test_lengths_beyond_16_bits_and_empty_documents():
    sizes = ints([0, 5, 65535, 0, 0, 65534, 1 << 33, *range(200), 0])
    lengths = Lengths(Lengths.joined(map(Lengths.part, (sizes[:3], sizes[3:3], sizes[3:]))).store())
    assert lengths.sizes(np.arange(len(sizes))).tolist() == sizes.tolist()
    starts = lengths.starts(np.arange(len(sizes) + 1))
    assert starts.tolist() == [0, *sizes.cumsum()]
    filled = np.flatnonzero(sizes)
    assert lengths.holders(starts[filled]).tolist() == lengths.holders(starts[filled + 1] - 1).tolist() == [*filled]


def test_best_fit_takes_the_largest_first_and_the_fullest_bin():
    assert best_fit(ints([2, 7, 4, 6, 3, 3, 3]), 10).tolist() == [2, 0, 1, 1, 0, 2, 2]


@pytest.mark.parametrize(("shard", "source"), [(20_000, None), (5000, 1000), (5000, 50), (40, 40)])
@pytest.mark.parametrize("whole", [False, True])
def test_web_like_lengths_fill_their_rows_with_every_token_once(whole, shard, source):
    lengths, division = web_like(20_000), division_of(20_000, shard, source)
    packing = best_fitted(lengths, 2048, division) if whole else Joined(lengths, 2048)
    pieces = packing.pieces(np.arange(packing.rows))
    filled = np.bincount(pieces.rows, pieces.lengths)
    assert filled.max() == 2048
    assert filled.mean() > 0.99 * 2048 if whole else (filled[:-1] == 2048).all()
    starts = lengths.starts(pieces.documents) + pieces.offsets
    order = starts.argsort()
    assert [*starts[order], lengths.total] == [0, *pieces.lengths[order].cumsum()]
    if whole:
        assert (np.bincount(pieces.documents) == -(-lengths.sizes(np.arange(20_000)) // 2048)).all()
    assert packing.layout(division).samples == packing.rows


def test_the_rows_never_change_since_saved_states_depend_on_them():
    lengths = Lengths(Lengths.part(np.arange(3000) * 7919 % 1500 + 1))
    division = division_of(3000, 2000, 100)
    packing = best_fitted(lengths, 1024, division)
    assert packing.layout(division).block_samples.tolist() == [439, 442, 586, 735]
    assert packing.pieces(ints([5, 900])).documents.tolist() == [4, 115, 258, 343, 411, 479, 1214, 1724]
    assert Joined(lengths, 1024).layout(division).block_samples.tolist() == [438, 515, 512, 367, 367]
