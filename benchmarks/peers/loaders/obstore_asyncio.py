"""What a careful person writes by hand: obstore's asynchronous API, with `workers` GETs in flight. It keeps nothing.

Samples come in the order in which they arrive, which spares it the wait for a slow one.
"""

import asyncio
import random

from obstore.store import S3Store


def store_of(job):
    return S3Store.from_url(job.url, client_options={"allow_http": True})


def shuffled_keys(store):
    keys = [entry["path"] for entry in store.list(chunk_size=1000).collect()]
    random.shuffle(keys)
    return keys


async def _fetch(store, keys, arrived):
    for key in keys:
        reply = await store.get_async(key)
        await arrived.put(bytes(await reply.bytes_async()))


async def _batch(arrived, size):
    return [await arrived.get() for _ in range(size)]


def load(job):
    store, loop = store_of(job), asyncio.new_event_loop()
    keys, arrived = shuffled_keys(store), asyncio.Queue(4 * job.batch_size)
    todo = iter(keys)
    tasks = [loop.create_task(_fetch(store, todo, arrived)) for _ in range(max(1, job.workers))]
    for first in range(0, len(keys), job.batch_size):
        yield loop.run_until_complete(_batch(arrived, min(job.batch_size, len(keys) - first)))
    loop.run_until_complete(asyncio.gather(*tasks))
