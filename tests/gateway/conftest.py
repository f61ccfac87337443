import pytest

from tests.gateway.helpers import gateway_of
from tests.origins import servers
from tests.origins.conftest import _own_home, nowhere  # noqa: F401


@pytest.fixture
def gateway(node):
    with gateway_of(node) as endpoint:
        yield endpoint


@pytest.fixture(scope="package")
def _minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as place:
        yield place


@pytest.fixture
def minio(_minio, node, monkeypatch):
    for name, value in _minio.environment.items():
        monkeypatch.setenv(name, value)
    return _minio
