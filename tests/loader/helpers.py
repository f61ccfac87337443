import threading
import time

import tiercache


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def indices(batches):
    return [batch["__index__"].tolist() for batch in batches]


def valid_indices(batches):
    return [index for batch in batches for index in batch["__index__"][batch["__valid__"]].tolist()]


def fetched(store, prefix):
    return [request.url for request in store.log() if request.operation == "get" and request.url.startswith(prefix)]


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("tiercache-read-ahead", "tiercache-decode")}


class Own:
    """A user's dataset that says what it reads."""

    def __init__(self, prefix):
        self.cache = tiercache.connect()
        self.urls = [info.url for info in self.cache.list(prefix)]

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        return {"number": index, "data": self.cache.read(self.urls[index])}

    def reads(self, index):
        return [(self.urls[index], 0, None)]
