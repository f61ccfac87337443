"""Whole numbers beyond int64, such as hashes, keep their values in a batch."""

import pytest

from tiercache_adapters.numpy import Loader


@pytest.mark.parametrize("numbers", [[2**63 + 1, 1], [2**63 + 1, -1], [2**70 + 1, 1]])
def test_they_do_not_become_floats(numbers):
    with Loader([{"hash": number} for number in numbers], 2) as loader:
        (batch,) = loader
    assert [int(value) for value in batch["hash"]] == numbers
