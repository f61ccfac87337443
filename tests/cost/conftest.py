import time

import pytest

_DAY_SECONDS, _MARGIN_SECONDS = 86400, 20


@pytest.fixture(autouse=True)
def _within_one_day():
    """The ledger's day ends at midnight UTC, which must not fall between a test's writing and its reading."""
    if (left_seconds := -time.time() % _DAY_SECONDS) < _MARGIN_SECONDS:
        time.sleep(left_seconds)
