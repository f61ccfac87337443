import contextlib
import itertools
import uuid

import psutil

from tests.helpers import until
from tiercache._cost.ledger import total

_PROOF_BYTES = 100_000


def family(node):
    return psutil.Process(node.status()["pid"]).children(recursive=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def workers(node):
    found = []
    for process in family(node):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if process.name() == "tiercache-fetch" and is_alive(process) else []
    return found


def has_memory(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_info().vms > 0
    return False


@contextlib.contextmanager
def through_workers(node, size_bytes):
    """They must receive at least so much meanwhile."""
    crew = workers(node)
    before = sum(worker.io_counters().read_chars for worker in crew)
    yield
    assert sum(worker.io_counters().read_chars for worker in crew) - before >= size_bytes


def wait_for_workers(node, store, count=2):
    """Read until so many have taken a request. A daemon fetches by itself until its workers have started."""
    cache, place, numbers = node.connect(job="warm-up"), f"s3://data/{uuid.uuid4().hex}/", itertools.count()

    def are_ready():
        if len(found := [one for one in workers(node) if one.io_counters().read_chars > _PROOF_BYTES]) == count:
            return found
        objects = {f"{place}{next(numbers)}": bytes(_PROOF_BYTES) for _ in range(4)}
        store.put_many(objects)
        cache.read_many([(url, 0, None) for url in objects])
        return None

    ready = until(are_ready)
    store.clear_log()
    return ready


def ledger(node, job):
    return total(entry for entry in node.client().ledger() if entry[1].job == job).summary()["origin"]
