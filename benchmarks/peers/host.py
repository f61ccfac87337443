"""A contender's process: `python -m benchmarks.peers.host MODULE DESCRIPTOR`.

It imports the library once, which takes seconds, and forks for each job, so that no job inherits another's state.
The job then has the channel to itself until it ends. Each request gets one reply: (error or None, value).
"""

import atexit
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection

import numpy as np

import benchmarks.local  # noqa: F401
from benchmarks.peers import timing
from benchmarks.peers.job import WINDOW


def _images(directory):
    images = sorted(directory.glob("*/*.jpg"), key=lambda path: (path.name, path))
    labels = {folder: label for label, folder in enumerate(sorted({image.parent for image in images}))}
    return ({"image": image.read_bytes(), "label": labels[image.parent]} for image in images)


def _windows(directory):
    return (row for path in sorted(directory.iterdir()) for row in np.fromfile(path, np.uint16).reshape(-1, WINDOW))


class _Requests:
    def __init__(self, library):
        self._library, self._loader = library, None

    def write(self, source, directory, original, shard_bytes):
        if source == "energon":
            self._library.prepare(directory, original)
            return
        samples = _windows(original) if source.endswith("tokens") else _images(original)
        self._library.write(source, directory, samples, shard_bytes)

    def epoch(self, job, total, **limits):
        """The first includes opening the data set and starting the workers."""
        started = time.perf_counter()
        if self._loader is None:
            self._loader = self._library.load(job)
        self._batches = iter(self._loader)  # kept, so that a cut epoch is not wound down within the run
        return timing.run(job, self._batches, started, total, **limits)


def _serve(library, channel):
    requests = _Requests(library)
    try:
        channel.send((None, None))
        while request := channel.recv():
            name, arguments, options = request
            try:
                channel.send((None, getattr(requests, name)(*arguments, **options)))
            except Exception:
                channel.send((traceback.format_exc(), None))
    finally:
        # A DataLoader would wait seconds for each busy worker.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():
            worker.kill()
        atexit._run_exitfuncs()  # Streaming's remove its shared memory
        os._exit(0)


def main(module, descriptor):
    channel = Connection(int(descriptor))
    library = importlib.import_module(f"benchmarks.peers.loaders.{module}")
    gc.freeze()  # or each fork's first collection would copy all that was imported
    channel.send((None, None))
    while channel.recv():
        if not (pid := os.fork()):
            _serve(library, channel)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        channel.send((f"its process ended with status {status}" if status else None, None))


if __name__ == "__main__":
    main(*sys.argv[1:])
