"""A network link on loopback that can be watched, cut, slowed and damaged."""

import contextlib
import socket
import threading
import time


class Wire:
    """Forwards connections from its own `port` to a daemon's. `mode` is "whole", "cut", "slow" or "damaging"."""

    def __init__(self, target_port, records=False):
        self._target, self._records = ("127.0.0.1", target_port), records
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.mode = self._listener.getsockname()[1], "whole"
        self.sent, self.answered, self._sockets = bytearray(), bytearray(), [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                try:
                    self._sockets.append(far := socket.create_connection(self._target))
                except ConnectionError:
                    near.close()
                    continue
                for ends in ((near, far, self.sent), (far, near, self.answered)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink, record):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 14 if self.mode == "slow" else 1 << 20)):
                if self.mode == "slow":
                    time.sleep(0.2)
                elif self.mode == "damaging" and record is self.answered and len(data) > 1000:
                    data[len(data) // 2] ^= 1
                if self._records:
                    record += data
                if self.mode != "cut":
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
