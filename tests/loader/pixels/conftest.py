import pytest

from benchmarks.node import Node


@pytest.fixture(scope="module")
def _node(tmp_path_factory):
    """Pixels take only unused room, and other tests may have left none in the node that they share."""
    with Node(tmp_path_factory.mktemp("node")) as node, node.connect():
        yield node
