"""The node's fetchers: one for each endpoint, whoever asks. They share the fetch workers."""

import resource
from collections.abc import Callable

from tiercache._base import machine
from tiercache._fetch.fetcher import Fetcher
from tiercache._fetch.health import StoreHealth
from tiercache._fetch.workers import FetchWorkers, default_count
from tiercache._origins.base import Origin
from tiercache._tiers.ram import RamTier

_MAX_REQUESTS = 512


class Fetchers:
    """A fetcher for each endpoint. It may fork `processes` workers, so create it before any thread has started."""

    def __init__(self, warn: Callable[[str], None], ram: RamTier, processes: int | None) -> None:
        self._warn = warn
        self._by_endpoint: dict[str, Fetcher] = {}
        self._max_requests = max(8, min(_MAX_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4))
        self.workers: FetchWorkers | None = None
        if processes := default_count(machine.core_count(), ram.limit_bytes) if processes is None else processes:
            try:
                self.workers = FetchWorkers(processes, ram.map, warn)
                ram.make_way(self.memory_bytes)
            except OSError as error:
                warn(f"cannot start fetch workers ({error}), so the daemon fetches by itself")

    def __getitem__(self, origin: Origin) -> Fetcher:
        if origin.endpoint not in self._by_endpoint:
            self._by_endpoint[origin.endpoint] = Fetcher(self._max_requests, self._warn, self.workers)
        return self._by_endpoint[origin.endpoint]

    def health(self) -> list[StoreHealth]:
        """How each endpoint that has been asked anything has answered."""
        return [fetcher.health(endpoint) for endpoint, fetcher in sorted(self._by_endpoint.items())]

    @property
    def memory_bytes(self) -> int:
        return self.workers.memory_bytes if self.workers else 0

    def close(self) -> None:
        if self.workers:
            self.workers.close()
