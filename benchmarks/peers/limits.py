"""What this machine can do at all, as medians of three."""

import http.client
import io
import mmap
import os
import socket
import statistics
import threading
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from benchmarks.harness import MIB, drain, in_processes, seconds_of
from benchmarks.peers.job import WINDOW
from tiercache import decoders
from tiercache._base import allocator
from tiercache._decoders.images import pixels
from tiercache._decoders.images.image import Source

_BYTES = 256 * MIB


def _rate(amount, work):
    work()
    return amount / statistics.median(seconds_of(work) for _ in range(3))


def _memcpy():
    source, target = np.ones(_BYTES, np.uint8), np.ones(_BYTES, np.uint8)
    return _rate(_BYTES, lambda: np.copyto(target, source))


def _shuffled_copies(size, batch_size, as_bytes):
    """Samples a second out of shared memory, with no order to compute and nothing to look up."""
    allocator.keep_batches_of(size * batch_size)
    memory = mmap.mmap(-1, 2 * _BYTES)
    rows = np.ndarray((len(memory) // size, size), np.uint8, memory)
    rows[:] = 1
    batches = np.array_split(np.random.default_rng(0).permutation(len(rows)), len(rows) // batch_size)

    def copied(batch):
        return [memory[start : start + size] for start in (batch * size).tolist()] if as_bytes else rows[batch]

    return _rate(len(rows), lambda: drain(map(copied, batches)))


def _crops(jpegs, processes):
    """Crops of pixels that are in hand, with nothing to look up and no batch to make."""
    decoder, out = decoders.Image(224, crop="random"), np.empty((3, 224, 224), np.uint8)
    images = [pixels.whole(jpeg, decoder.form) for jpeg in jpegs] * 8
    views = [Source(image, 0, 0, decoder.cuts(image.shape[:2], seed), out) for seed, image in enumerate(images)]

    def work(_, barrier):
        barrier.wait()
        return _rate(len(views), lambda: decoder.render(views))

    return sum(in_processes(work, processes))


def _loopback():
    piece, buffer = bytes(MIB), bytearray(MIB)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):

        def transfer():
            sending = threading.Thread(target=lambda: [sender.sendall(piece) for _ in range(_BYTES // MIB)])
            sending.start()
            for _ in range(_BYTES // MIB):
                receiver.recv_into(buffer, MIB, socket.MSG_WAITALL)
            sending.join()

        return _rate(_BYTES, transfer)


def _one_connection(stage):
    size = 32 * MIB
    stage.store.put("s3://bench/one-connection", bytes(size))
    connection, buffer = http.client.HTTPConnection(urlsplit(stage.store.endpoint).netloc), bytearray(size)

    def body_seconds():
        connection.request("GET", "/bench/one-connection")
        response = connection.getresponse()
        return seconds_of(lambda: response.readinto(buffer))

    try:
        return size / statistics.median(body_seconds() for _ in range(3))
    finally:
        connection.close()
        stage.store.delete("s3://bench/one-connection")


def measure(stage):
    jpegs = [path.read_bytes() for path in sorted(stage.jpegs.glob("*/*.jpg"))[:150]]

    form = decoders.Image().form

    def decoding(decode):
        return _rate(len(jpegs), lambda: all(decode(jpeg) is not None for jpeg in jpegs))

    return {
        "memcpy on one core, MB": _memcpy() / 1e6,
        "copying alone on one core, 104 KB samples into `bytes`": _shuffled_copies(104_000, 64, as_bytes=True),
        "gathering alone on one core, token windows": _shuffled_copies(2 * WINDOW, 256, as_bytes=False),
        "cropping alone on one core, from pixels": _crops(jpegs, 1),
        "cropping alone in a process on each core, from pixels": _crops(jpegs, len(os.sched_getaffinity(0))),
        "one TCP connection on loopback, MB": _loopback() / 1e6,
        "one connection to the store, MB": _one_connection(stage) / 1e6,
        "decoding alone on one core with libjpeg-turbo, images": decoding(lambda jpeg: pixels.whole(jpeg, form)),
        "decoding alone on one core with Pillow, images": decoding(lambda jpeg: Image.open(io.BytesIO(jpeg)).load()),
    }
