"""A dataset dealt among a Ray cluster's nodes, and opened again on each."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray

import tiercache
from tiercache import Cache, ConfigError, Dataset
from tiercache._base.arrayfile import ArrayFile, sealed_memfd
from tiercache._base.ranges import Ints, expand
from tiercache._datasets.restoring import saved_dataset
from tiercache._datasets.stored import stored_parts
from tiercache._loader import jobs
from tiercache._order.layout import Layout
from tiercache_adapters.ray import _peers, _placing

# The driver decides these. The directory, the limits and the credentials are each node's own.
_JOB_SETTINGS = {"endpoint_url", "profile", "no_sign_request", "requester_pays", "retry_seconds", "job_cap", "day_cap"}


def _layout(data: Dataset) -> Layout:
    """A shard that is indexed when it is first read is fetched whole, so it goes to one node."""
    return data.layout(any(part.format.is_lazy or part.prefers_whole_objects for part in stored_parts(data)))


@dataclass(frozen=True)
class Parcel:
    """A dataset for other nodes. It brings its manifest, so that none of them lists or indexes the data again."""

    manifest: Any
    digest: str
    settings: tuple[tuple[str, object], ...]

    @classmethod
    def of(cls, data: Dataset) -> "Parcel":
        file, client = data.to_file(), data.cache.client
        settings = client.settings.model_dump(include=_JOB_SETTINGS & client.settings.model_fields_set)
        return cls(ray.put(bytes(file.data)), file.digest, tuple((settings | {"job": jobs.claim(data, None)}).items()))

    @property
    def dataset(self) -> Dataset:
        """The whole dataset, read through this node's daemon."""
        return _opened(self)[0]

    def open(self, parts: Ints) -> tuple[Dataset, Ints]:
        """The samples of these parts, read through this node's daemon, and their indices in the whole."""
        data, layout = _opened(self)
        which, offsets = expand(parts[:, 1] - parts[:, 0])
        indices = layout.index_at(parts[which, 0] + offsets)
        return data.select(indices), indices


@functools.lru_cache(maxsize=4)
def _opened(parcel: Parcel) -> tuple[Dataset, Layout]:
    cache, name = Cache(dict(parcel.settings)), f"saved {parcel.digest}"
    file = cache.client.get_or_make_metadata(name, lambda: ArrayFile(sealed_memfd([ray.get(parcel.manifest)]), name))
    data = saved_dataset(cache, file)
    return data, _layout(data)


@dataclass(frozen=True)
class Share:
    """One node's part of a dataset. `parts` are as `_placing.shares` gives them."""

    node_id: str
    node_name: str
    cpus: int
    parcel: Parcel
    parts: Ints
    sample_bytes: float


def live_nodes() -> dict[str, dict[str, Any]]:
    """The nodes that can run tasks, by names that outlast a restart of Ray, as their caches do."""
    nodes, counts = {}, Counter[str]()
    for node in sorted(ray.nodes(), key=lambda node: node["NodeID"]):
        if node["Alive"] and node["Resources"].get("CPU"):
            host = node["NodeManagerHostname"]
            nodes[f"{host}#{counts[host]}"] = node
            counts[host] += 1
    if not nodes:
        raise ConfigError("no node of this Ray cluster has a CPU: wait for its workers to start")
    return nodes


def deal(data: object, options: dict[str, Any]) -> list[Share]:
    """The share of each node that has one."""
    if not isinstance(data, Dataset):
        data = tiercache.dataset(data, **options)
    elif options:
        raise ConfigError(f"{', '.join(options)} cannot apply to a dataset that is open: pass it to tiercache.dataset")
    if not ray.is_initialized():
        ray.init()
    nodes, layout, parcel = live_nodes(), _layout(data), Parcel.of(data)
    if data.cache.client.settings.has_peers:
        _peers.introduce(nodes.values(), dict(parcel.settings))
    sample_bytes = layout.size_bytes / max(1, layout.samples)
    return [
        Share(node["NodeID"], name, int(node["Resources"]["CPU"]), parcel, parts, sample_bytes)
        for (name, node), parts in zip(nodes.items(), _placing.shares(layout, list(nodes)), strict=True)
        if len(parts)
    ]
