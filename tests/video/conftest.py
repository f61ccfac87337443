import gc

import pytest


@pytest.fixture(autouse=True)
def _on_the_shared_node(node):
    """PyAV's encoders and resamplers leave threads in cycles, and a forked child that collects those hangs."""
    yield
    gc.collect()
