"""The node's fetchers: one for each endpoint, whoever asks."""

import resource
from collections.abc import Callable

from tiercache._fetch.fetcher import Fetcher
from tiercache._origins.base import Origin

_MAX_REQUESTS = 512


class Fetchers:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._by_endpoint: dict[str, Fetcher] = {}
        self._max_requests = max(8, min(_MAX_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4))

    def __getitem__(self, origin: Origin) -> Fetcher:
        if origin.endpoint not in self._by_endpoint:
            self._by_endpoint[origin.endpoint] = Fetcher(self._max_requests, self._warn)
        return self._by_endpoint[origin.endpoint]
