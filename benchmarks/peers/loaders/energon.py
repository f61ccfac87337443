"""Megatron Energon, on WebDataset shards that it has prepared. It reads a store through the Multi-Storage Client."""

import json
import os
import shutil

import multistorageclient.providers.s3  # noqa: F401
from megatron.energon import Cooker, TaskEncoder, WorkerConfig, get_loader, get_train_dataset, stateless
from megatron.energon.flavors import BaseWebdatasetFactory
from torch.utils.data import default_collate

from benchmarks.peers.job import transform
from benchmarks.peers.loaders import SHUFFLE_BUFFER


def prepare(directory, shards):
    """What `energon prepare` does, on a copy of the shards."""
    shutil.copytree(shards, directory, copy_function=os.link)
    names = sorted(path.name for path in directory.iterdir())
    BaseWebdatasetFactory.prepare_dataset(directory, names, split_parts_ratio=[("train", 1)], workers=2)
    kind = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    (directory / ".nv-meta" / "dataset.yaml").write_text(json.dumps(kind))


def _remote(job):
    """With the local cache that its guide to remote datasets recommends.

    By default each of its small reads would be a call of the client, with a HEAD to check the version.
    """
    bucket, _, prefix = job.url.removeprefix("s3://").partition("/")
    provider = {"type": "s3", "options": {"base_path": bucket, "endpoint_url": os.environ["AWS_ENDPOINT_URL"]}}
    profile = {"storage_provider": provider, "caching_enabled": True}
    cache = {"size": "100G", "location": str(job.cache / "msc"), "check_source_version": False}
    config = {"profiles": {"store": profile}, "cache": cache}
    (path := job.cache / "msc.json").write_text(json.dumps(config))
    os.environ.update(MSC_CONFIG=str(path), MSC_REMOTE_READ_BUFFER_SIZE=str(4 << 20))
    return f"msc://store/{prefix}"


def load(job):
    work = transform(job)

    class Encoder(TaskEncoder):
        decoder, cookers = None, (Cooker(stateless(lambda sample: sample)),)

        @stateless
        def encode_sample(self, sample):
            return work(sample["jpg"])

        def batch(self, samples):
            return default_collate(samples)

    dataset = get_train_dataset(
        str(job.directory) if job.warm else _remote(job),  # a local copy is what its cache holds once warm
        batch_size=job.batch_size,
        shuffle_buffer_size=SHUFFLE_BUFFER,
        max_samples_per_sequence=None,  # which lets it read each shard straight through
        worker_config=WorkerConfig(rank=0, world_size=1, num_workers=job.workers),
        task_encoder=Encoder(),
        repeat=False,
    )
    return get_loader(dataset)
