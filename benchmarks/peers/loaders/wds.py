"""WebDataset, which fetches with curl."""

import os

import webdataset
from torch.utils.data import DataLoader

from benchmarks.peers.job import transform
from benchmarks.peers.loaders import SHUFFLE_BUFFER, loader_options


def load(job):
    # Cold, it streams, since its cache would fetch a whole shard before reading any. Warm, that cache is a local copy.
    prefix = f"{job.directory}/" if job.warm else job.url.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])
    urls, work = [prefix + path.name for path in sorted(job.directory.iterdir())], transform(job)
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls), empty_check=False).shuffle(SHUFFLE_BUFFER)
    return DataLoader(dataset.map(lambda sample: work(sample["jpg"])), **loader_options(job))
