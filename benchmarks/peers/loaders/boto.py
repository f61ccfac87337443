"""What people write themselves: a GET for each sample with boto3, behind diskcache."""

import boto3
import diskcache
from torch.utils.data import DataLoader

from benchmarks.peers.job import transform
from benchmarks.peers.loaders import loader_options


class _Objects:
    def __init__(self, job):
        self._bucket, _, prefix = job.url.removeprefix("s3://").partition("/")
        self._client, self._transform = boto3.client("s3"), transform(job)
        self._cache = diskcache.FanoutCache(job.cache, timeout=60, eviction_policy="none")
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        self._keys = [entry["Key"] for page in pages for entry in page["Contents"]]
        self._client.close()  # workers inherit the client, which is dear to make, but not its connection

    def __len__(self):
        return len(self._keys)

    def __getitem__(self, index):
        key = self._keys[index]
        if (data := self._cache.get(key)) is None:
            data = self._client.get_object(Bucket=self._bucket, Key=key)["Body"].read()
            self._cache.set(key, data)
        return self._transform(data)


def load(job):
    return DataLoader(_Objects(job), shuffle=True, **loader_options(job))
