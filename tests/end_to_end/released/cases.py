"""What the release's samples are made from, and how their contents are summed up. Both releases run this code."""

import contextlib
import hashlib
import itertools
import select
import socket
import socketserver
import threading
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

import tiercache
from tiercache_adapters.numpy import Loader

FOLDER = Path(__file__).with_name("0.1.0")
PREFIX = "s3://data/released/"
DATASETS = {
    "files": ("files/", {"format": "files"}),
    "imagefolder": ("images/", {}),
    "webdataset": ("tars/", {}),
    "lazy-webdataset": ("tars/", {"samples_per_shard": 9, "fields": {"label": "cls"}}),
    "compressed-webdataset": ("tgz/", {}),
    "tokens": ("tokens/", {"seq_len": 2, "dtype": "uint16"}),
    "npy-tokens": ("npy/", {"seq_len": 4, "stride": 3}),
    "megatron": ("megatron/", {"seq_len": 4}),
    "tfrecord": ("tfrecord/", {}),
    "jsonl": ("jsonl/", {}),
    "compressed-jsonl": ("jsonl-gz/", {"columns": ["text"]}),
    "text": ("text/", {"format": "text"}),
    "zip": ("zip/", {}),
    "parquet": ("parquet/", {}),
    "arrow": ("arrow/", {}),
    "hdf5": ("hdf5/", {}),
    "lmdb": ("lmdb/", {}),
    "mds": ("mds/", {}),
    "litdata": ("litdata/", {}),
}
NAMES = (*DATASETS, "selection", "mix")
SHUFFLES = (False, True, "full")


@contextlib.contextmanager
def at_fixed_endpoint(store):
    """Relay an address that never changes to the store, since a cache directory knows objects by their endpoint."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(store.endpoint).port)) as upstream:
                other = {self.request: upstream, upstream: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        request_queue_size = 256

    with Server(("127.0.71.1", 19471), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield "http://127.0.71.1:19471"
        finally:
            server.shutdown()


def put_objects(store):
    with zipfile.ZipFile(FOLDER / "objects.zip") as archive:
        store.put_many({PREFIX + name: archive.read(name) for name in archive.namelist()})


def opened(name):
    if name == "selection":
        return opened("webdataset").select([20, 3, 4, 5, 11, 0, 19, 7, 12, 13])
    if name == "mix":
        return tiercache.mix([(opened("tokens"), 0.7), (opened("npy-tokens"), 0.2), (opened("megatron"), 0.1)])
    path, options = DATASETS[name]
    return tiercache.dataset(PREFIX + path, **options)


def digest(samples):
    plain = [{name: np.asarray(value).tolist() for name, value in sorted(sample.items())} for sample in samples]
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]


def contents(data):
    return digest(data.__getitems__(range(len(data))))


def loader(data, shuffle, rank=0, world_size=1):
    batch_size = (2 if len(data) < 100 else 600) // world_size
    return Loader(data, batch_size, shuffle=shuffle, seed=7, collate=list, rank=rank, world_size=world_size)


def two_passes(loader):
    """The rest of the loader's epoch, and the next."""
    with loader:
        return digest(sample for batch in itertools.chain(loader, loader) for sample in batch)
