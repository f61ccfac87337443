"""The peers' side of `benchmarks.peers`. It runs in their environment, as a script.

peer_loaders.py write KIND DIRECTORY JPEGS   writes shards of the JPEGs' bytes and labels
peer_loaders.py time KIND DIRECTORY          prints the samples a second for each number of workers, as JSON
"""

import gc
import json
import statistics
import sys
import time
from pathlib import Path

_SHARD_BYTES = 64 << 20
_BATCH_SIZE = 64
_WORKERS = (0, 1, 2, 3)
_ROUNDS = 3


def _samples(jpegs):
    images = sorted(Path(jpegs).glob("*/*.jpg"), key=lambda path: (path.name, path))
    labels = {folder: label for label, folder in enumerate(sorted({image.parent for image in images}))}
    return ({"image": image.read_bytes(), "label": labels[image.parent]} for image in images)


def write(kind, directory, jpegs):
    if kind == "mds":
        from streaming import MDSWriter

        with MDSWriter(out=directory, columns={"image": "bytes", "label": "int"}, size_limit=_SHARD_BYTES) as writer:
            for sample in _samples(jpegs):
                writer.write(sample)
        return
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(directory, chunk_bytes=_SHARD_BYTES)
    for index, sample in enumerate(_samples(jpegs)):
        writer.add_item(index, sample if kind == "litdata-dicts" else tuple(sample.values()))
    writer.done()
    writer.merge()


def _loader(kind, directory, workers):
    """Over a local copy, which is what either library's own cache holds once it is warm."""
    options = {"batch_size": _BATCH_SIZE, "num_workers": workers, "persistent_workers": workers > 0}
    if kind == "mds":
        from streaming import StreamingDataset
        from torch.utils.data import DataLoader

        return DataLoader(StreamingDataset(local=directory, shuffle=True, batch_size=_BATCH_SIZE), **options)
    from litdata import StreamingDataLoader, StreamingDataset

    return StreamingDataLoader(StreamingDataset(directory, shuffle=True), **options)


def _rate(loader):
    started = time.perf_counter()
    samples = sum(len(batch["label"] if isinstance(batch, dict) else batch[1]) for batch in loader)
    return samples / (time.perf_counter() - started)


def time_loaders(kind, directory):
    rates = {}
    for workers in _WORKERS:
        loader = _loader(kind, directory, workers)
        _rate(loader)
        rates[workers] = statistics.median(_rate(loader) for _ in range(_ROUNDS))
        del loader
        gc.collect()  # ending its workers can take seconds, which must not count against the next loader
    print(json.dumps(rates))


if __name__ == "__main__":
    {"write": write, "time": time_loaders}[sys.argv[1]](*sys.argv[2:])
