import pytest

from benchmarks.node import Node
from tests.fetch.helpers import wait_for_workers
from tests.origins.conftest import authority, serve

__all__ = ["authority", "serve"]


@pytest.fixture(scope="package")
def _crewed(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("crewed"), fetch_processes=2) as node, node.connect():
        yield node


@pytest.fixture
def crewed(_crewed, store):
    """A node with two fetch workers, which tests share. No test may harm them."""
    wait_for_workers(_crewed, store)
    return _crewed
