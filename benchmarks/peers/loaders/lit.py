"""LitData: `StreamingDataset` on its own chunks, and `StreamingRawDataset` on loose files."""

import boto3.s3.transfer  # noqa: F401
import obstore.store  # noqa: F401
import pyarrow.ipc  # noqa: F401
import s3fs  # noqa: F401
import torch
from litdata import StreamingDataLoader, StreamingDataset, StreamingRawDataset, TokensLoader
from litdata.streaming import downloader
from litdata.streaming.writer import BinaryWriter
from torch.utils.data import DataLoader

from benchmarks.peers.job import WINDOW, transform
from benchmarks.peers.loaders import loader_options

# It has no setting for a store without TLS.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def write(source, directory, samples, shard_bytes):
    """Through the writer behind `optimize`, uncompressed as by default."""
    if source == "litdata-tokens":
        # Its guide to language models makes chunks of half the usual size.
        writer = BinaryWriter(str(directory), chunk_size=shard_bytes // 4, item_loader=TokensLoader())
        samples = (torch.tensor(window) for window in samples)
    else:
        writer = BinaryWriter(str(directory), chunk_bytes=shard_bytes)
    for index, sample in enumerate(samples):
        writer.add_item(index, tuple(sample.values()) if source == "litdata-tuples" else sample)
    writer.done()
    writer.merge()


def load(job):
    if job.source == "raw-jpegs":
        # Writing its cache would only slow a cold epoch, and is off by default.
        dataset = StreamingRawDataset(job.url, str(job.cache), cache_files=job.warm, transform=transform(job))
        return DataLoader(dataset, shuffle=True, **loader_options(job))
    if job.samples == "windows":
        options = {"item_loader": TokensLoader(block_size=WINDOW)}
    else:
        field, work = 0 if job.source == "litdata-tuples" else "image", transform(job)
        options = {"transform": lambda sample: work(sample[field])}
    # A local copy is what its cache holds once warm, and it maps one in place, which is faster.
    location = str(job.directory) if job.warm else job.url
    dataset = StreamingDataset(location, str(job.cache), shuffle=True, max_cache_size="100GB", **options)
    return StreamingDataLoader(dataset, **loader_options(job))
