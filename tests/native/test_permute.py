"""The order must not depend on whether the C module is built."""

import numpy as np
import pytest

from tiercache import _native
from tiercache._order.hashing import hash_of, permute

pytestmark = pytest.mark.skipif(not _native.compiled, reason="the C module is not built")


def test_c_and_numpy_permute_alike(monkeypatch):
    rng = np.random.default_rng(0)
    roots = rng.integers(2, 1 << 31, 500)
    sizes = np.concatenate([np.arange(1, 300), roots, roots**2 - 1, roots**2, roots**2 + 1])
    cases = [
        (rng.integers(sizes), sizes, hash_of(sizes)),
        (np.arange(999), 999, hash_of(1)),
        (sizes[:0], 0, hash_of(1)),
    ]
    compiled = [permute(*case).tolist() for case in cases]
    monkeypatch.setattr(_native, "compiled", None)
    assert compiled == [permute(*case).tolist() for case in cases]


@pytest.mark.parametrize(("position", "size"), [(0, 0), (5, 5), (-1, 5), (0, -1)])
def test_a_position_outside_the_permutation_is_refused(position, size):
    with pytest.raises(ValueError, match="outside"):
        permute(np.array([position]), size, hash_of(1))
