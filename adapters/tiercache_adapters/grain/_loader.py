"""The loader at the head of a Grain pipeline."""

from collections.abc import Iterator
from typing import Any

from tiercache._base.extras import require
from tiercache_adapters import numpy

_grain = require("grain", "grain")
_IterDataset: Any = _grain.IterDataset
_DatasetIterator: Any = _grain.DatasetIterator


class _BatchPass(_DatasetIterator):  # type: ignore[misc]
    """An iterator over one pass. Once restored, it yields the rest of the saved pass, even if that is nothing."""

    def __init__(self, loader: "Loader") -> None:
        super().__init__()
        self._loader = loader
        self._batches: Iterator[Any] | None = None
        loader.settled_schedule().begin_pass()  # Grain may ask for the state before the first batch

    def __next__(self) -> Any:
        if not self._loader.settled_schedule().has_next:
            raise StopIteration
        self._batches = self._batches or iter(self._loader)
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def set_state(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)
        self._batches = None


class _Batches(_IterDataset):  # type: ignore[misc]
    def __init__(self, loader: "Loader") -> None:
        super().__init__()
        self._loader = loader

    def __iter__(self) -> _BatchPass:
        return _BatchPass(self._loader)

    def __str__(self) -> str:
        return "tiercache.Loader"


class Loader(numpy.Loader):
    """A `tiercache_adapters.numpy.Loader`, with the same arguments, that can become a Grain dataset."""

    def to_dataset(self) -> Any:
        """Return a `grain.IterDataset` of batches. Each iterator is the next pass, and has the loader's state."""
        return _Batches(self)
