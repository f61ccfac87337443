import pytest

pytest.importorskip("tokenizers")


@pytest.fixture(autouse=True)
def _shared_node(node):
    """Every test reads through the shared node, unless it makes its own."""
