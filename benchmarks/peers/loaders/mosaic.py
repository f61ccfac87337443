"""MosaicML Streaming, on its own shards."""

import warnings

import boto3.s3.transfer  # noqa: F401
from streaming import MDSWriter, StreamingDataset
from torch.utils.data import DataLoader

from benchmarks.peers.job import WINDOW, transform
from benchmarks.peers.loaders import loader_options


def write(source, directory, samples, shard_bytes):
    columns = {"image": "bytes", "label": "int"}
    if source == "mds-tokens":
        columns, samples = {"tokens": f"ndarray:uint16:{WINDOW}"}, ({"tokens": window} for window in samples)
    with MDSWriter(out=str(directory), columns=columns, size_limit=shard_bytes) as writer:
        for sample in samples:
            writer.write(sample)


class _Samples(StreamingDataset):
    def __init__(self, job):
        # A local copy is what its cache holds once warm.
        where = {"local": str(job.directory)} if job.warm else {"remote": job.url, "local": str(job.cache)}
        super().__init__(**where, shuffle=True, batch_size=job.batch_size)
        self._transform = None if job.samples == "windows" else transform(job)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return self._transform(sample["image"]) if self._transform else sample["tokens"]


def load(job):
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    dataset = _Samples(job)
    for stream in dataset.streams:
        stream._downloader.clean_up()  # forked workers that share its connection stall for a minute
    return DataLoader(dataset, **loader_options(job))
