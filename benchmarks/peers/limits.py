"""What this machine can do at all, as medians of three."""

import http.client
import io
import socket
import statistics
import threading
from urllib.parse import urlsplit

import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.harness import MIB, seconds_of

_BYTES = 256 * MIB


def _rate(amount, work):
    work()
    return amount / statistics.median(seconds_of(work) for _ in range(3))


def _memcpy():
    source, target = np.ones(_BYTES, np.uint8), np.ones(_BYTES, np.uint8)
    return _rate(_BYTES, lambda: np.copyto(target, source))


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

    def decoding(decode):
        return _rate(len(jpegs), lambda: all(decode(jpeg) is not None for jpeg in jpegs))

    return {
        "memcpy on one core, MB": _memcpy() / 1e6,
        "one TCP connection on loopback, MB": _loopback() / 1e6,
        "one connection to the store, MB": _one_connection(stage) / 1e6,
        "decoding alone on one core with libjpeg-turbo, images": decoding(simplejpeg.decode_jpeg),
        "decoding alone on one core with Pillow, images": decoding(lambda jpeg: Image.open(io.BytesIO(jpeg)).load()),
    }
