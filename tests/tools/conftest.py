from tests.datasets.conftest import unlisted

__all__ = ["unlisted"]
