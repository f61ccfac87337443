"""tiercache for Grain: a random-access source, and the loader as an `IterDataset`."""

from tiercache_adapters.grain._loader import Loader
from tiercache_adapters.grain._source import Source

__all__ = ["Loader", "Source"]
