"""Whole numbers stay whole."""

import numpy as np
import pytest

from tiercache_adapters.numpy import Loader


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([2**63 + 1, 1], "uint64"), ([np.uint64(2**53 + 1), -1], "int64"), ([2**63 + 1, -1], None), ([2**64, 1], None)],
)
def test_large_whole_numbers_are_not_rounded(values, dtype):
    with Loader(values, 2) as loader:
        (batch,) = loader
    assert getattr(batch, "dtype", None) == dtype
    assert list(map(int, batch)) == list(map(int, values))
