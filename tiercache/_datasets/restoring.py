"""Making the dataset that a manifest describes."""

from dataclasses import replace
from typing import Any

from tiercache._base import signatures
from tiercache._base.arrayfile import ArrayFile
from tiercache._client.cache import Cache
from tiercache._datasets.attached import Attached
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.clips import TableClips
from tiercache._datasets.in_memory import InMemory
from tiercache._datasets.mixing import Mix
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import Reopener, Stored
from tiercache._datasets.text.counted import Counted
from tiercache._datasets.text.encoder import Encoder
from tiercache._datasets.text.held import Held
from tiercache._datasets.text.packed import Sequences
from tiercache._formats import manifest


def dataset_of(cache: Cache, file: ArrayFile, name: str, request: OpenRequest) -> Dataset:
    """Return a manifest's dataset. Its pickle looks for `name` in the node's metadata, and else repeats `request`."""
    asked = request.encoding
    given = Encoder.of(asked.get("tokenizer"), asked.get("field"), cache) if asked else None
    return _from_file(cache, file, reopener_of(cache, name, replace(request, encoding={})), given)


def saved_dataset(cache: Cache, file: ArrayFile) -> Dataset:
    """Return the dataset of a manifest that came from another machine, and so has no URL."""
    name = f"saved {file.digest}"
    return dataset_of(cache, file, name, OpenRequest((name,), "auto", "raise", {}))


def _from_file(cache: Cache, file: ArrayFile, reopener: Reopener, given: Encoder | None) -> Dataset:
    if file.meta["kind"] == "objects":
        return Stored(cache, file, reopener)
    if file.meta["kind"] == "table":
        return InMemory(cache, file)
    if file.meta["kind"] == "held":
        return Held(cache, file).with_encoder(given)
    parts = [_from_file(cache, part, reopener, given) for part in manifest.parts_of(file)]
    if file.meta["kind"] == "counted":
        return Counted(parts[0], file, None, reopener).with_encoder(given)
    if file.meta["kind"] == "sequences":
        return Sequences(parts[0], file.meta["seq_len"], file.meta["eos"], file.meta["whole"], file, reopener)
    if file.meta["kind"] == "attached":
        return Attached(cache, file, reopener, parts[0])
    if file.meta["kind"] == "clips":
        return TableClips(cache, file, reopener, parts[0])
    if file.meta["kind"] == "selection":
        return Selection(parts[0], file.arrays["indices"])
    return Mix.from_file(file, parts)


class _Reopened(dict[str, Dataset]):
    """The parts of one manifest by fingerprint. A pickle has it once and empty, so the manifest is opened only once."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def reopener_of(cache: Cache, name: str, request: OpenRequest) -> Reopener:
    reopened = _Reopened()

    def reopener() -> tuple[Any, ...]:
        return cache, vars(request) | {"urls": tuple(map(signatures.for_pickle, request.urls))}, name, reopened

    return reopener
