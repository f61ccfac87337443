"""The Amazon S3 Connector for PyTorch. It keeps no cache, so it is only ever cold."""

import functools
import os

import webdataset
from s3torchconnector import S3ClientConfig, S3IterableDataset, S3MapDataset
from torch.utils.data import DataLoader
from webdataset.tariterators import tar_file_iterator

from benchmarks.peers.job import PIECE_BYTES, transform
from benchmarks.peers.loaders import SHUFFLE_BUFFER, loader_options


def _images(shards):
    """As its examples read tars: WebDataset's parser on its streams."""
    return (file["data"] for shard in shards for file in tar_file_iterator(shard) if file["fname"].endswith(".jpg"))


def load(job):
    store = {
        "region": os.environ["AWS_DEFAULT_REGION"],
        "endpoint": os.environ["AWS_ENDPOINT_URL"],
        "s3client_config": S3ClientConfig(force_path_style=True),
    }
    if job.samples == "pieces":
        file = S3MapDataset.from_objects(job.url + next(job.directory.iterdir()).name, **store)[0]
        return ([piece] for piece in iter(functools.partial(file.read, PIECE_BYTES), b""))
    work = transform(job)
    if job.source == "shards":
        shards = S3IterableDataset.from_prefix(job.url, enable_sharding=True, **store)
        dataset = webdataset.DataPipeline(shards, _images, webdataset.shuffle(SHUFFLE_BUFFER), webdataset.map(work))
        return DataLoader(dataset, **loader_options(job))
    dataset = S3MapDataset.from_prefix(job.url, transform=lambda file: work(file.read()), **store)
    return DataLoader(dataset, shuffle=True, **loader_options(job))
