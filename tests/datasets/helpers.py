import io

import numpy as np


def everything(data):
    return data.__getitems__(range(len(data)))


def put(store, prefix, objects):
    store.put_many({prefix + key: data for key, data in objects.items()})


def put_named(store, prefix, keys):
    """Objects that hold their own keys."""
    put(store, prefix, {key: key.encode() for key in keys})


def gets(store, ending=""):
    return [request for request in store.log() if request.operation == "get" and request.url.endswith(ending)]


def fetched_bytes(store, ending=""):
    return sum(request.length for request in gets(store, ending))


def npy_of(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def keys_of(loader):
    with loader:
        return [key for batch in loader for key in batch["__key__"]]
