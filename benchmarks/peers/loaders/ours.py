"""tiercache, which sizes its own threads."""

import functools

import tiercache
import tiercache._decoders.images.pixels
import tiercache._formats.files
import tiercache._formats.tokens.format
import tiercache._formats.webdataset.format
from benchmarks.peers.job import DECODED, PIECE_BYTES, WINDOW
from tiercache import decoders
from tiercache_adapters.torch import Loader

_OPTIONS = {
    "tokens": {"format": "tokens", "dtype": "uint16", "seq_len": WINDOW},
    "mds": {"format": "mds"},
    "litdata-dicts": {"format": "litdata"},
    "litdata-tuples": {"format": "litdata"},
}
_FIELDS = {"tokens": "tokens", "shards": "jpg", "litdata-tuples": "0"}


class _Field:
    def __init__(self, loader, name):
        self._loader, self._name = loader, name

    def __iter__(self):
        return (batch[self._name] for batch in self._loader)


def _pieces(cache, url):
    with cache.open(url) as file:
        yield from ([piece] for piece in iter(functools.partial(file.read, PIECE_BYTES), b""))


def load(job):
    cache = tiercache.connect(**job.options["settings"])
    if job.samples == "pieces":
        return _pieces(cache, job.url + next(job.directory.iterdir()).name)
    name, decode = _FIELDS.get(job.source, "image"), None
    if job.samples in DECODED:
        cropping = {"crop": "random", "flip": True} if job.samples == "crops" else {"crop": "center"}
        decode = {name: decoders.Image(224, **cropping, **job.options.get("decoder", {}))}
    dataset = tiercache.dataset(job.url, cache=cache, **_OPTIONS.get(job.source, {}))
    return _Field(Loader(dataset, job.batch_size, shuffle=True, decode=decode), name)
