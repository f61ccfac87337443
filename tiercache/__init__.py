"""A node-local cache that feeds training jobs from object storage, and says what it cost."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"tiercache needs Linux, and this is {sys.platform}: use a Linux machine or container, or WSL 2 on Windows"
    )

from tiercache._base.objects import ObjectInfo
from tiercache._base.version import __version__
from tiercache._client.cache import Cache, connect
from tiercache._datasets.base import Dataset
from tiercache._datasets.mixing import mix
from tiercache._datasets.opening import dataset
from tiercache._datasets.sequences import sequences
from tiercache.errors import (
    AccessError,
    ConfigError,
    DaemonError,
    DatasetError,
    NotFoundError,
    ObjectChangedError,
    SampleError,
    SpendingCapError,
    StateError,
    StoreError,
    TiercacheError,
)

__all__ = [
    "AccessError",
    "Cache",
    "ConfigError",
    "DaemonError",
    "Dataset",
    "DatasetError",
    "NotFoundError",
    "ObjectChangedError",
    "ObjectInfo",
    "SampleError",
    "SpendingCapError",
    "StateError",
    "StoreError",
    "TiercacheError",
    "__version__",
    "connect",
    "dataset",
    "mix",
    "sequences",
]

# Pickles name these classes here, so that they outlive a move of the private modules.
Cache.__module__ = Dataset.__module__ = ObjectInfo.__module__ = __name__
