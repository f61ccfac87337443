"""The three fields that a causal language model takes, from rows that hold several documents. No I/O."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import whole_number
from tiercache._base.columns import Columns
from tiercache._base.ranges import Ints

IGNORED = -100
"""The label that transformers and torch leave out of the loss."""
TOKEN_BYTES = 3 * 8
"""What one token takes in the three fields."""
MOST_SEQ_LEN, MOST_ID = 1 << 28, (1 << 31) - 1


def checked_eos(eos: object) -> int:
    return whole_number(eos, "eos", 0, MOST_ID)


def fields_of(ids: Ints, labels: Ints, starts: Ints) -> Columns:
    """Return the fields of rows of `ids`. `labels` is changed in place.

    `starts` are the rising positions, in all rows laid end to end, at which a row or a document starts.
    """
    labels.reshape(-1)[starts] = IGNORED
    steps = np.ones(ids.size, np.int64)
    steps[starts] = 1 - np.diff(starts, prepend=-1)
    return {"input_ids": ids, "labels": labels, "position_ids": steps.cumsum(out=steps).reshape(ids.shape)}


def window_fields(windows: NDArray[Any], eos: int) -> Columns:
    """Return the fields of windows in which a document starts after each `eos`."""
    ids, is_start = windows.astype(np.int64), np.ones(windows.shape, bool)
    is_start[:, 1:] = ids[:, :-1] == eos
    return fields_of(ids, ids.copy(), np.flatnonzero(is_start))
