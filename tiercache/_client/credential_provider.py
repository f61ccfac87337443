"""The thread that resolves this process's credentials for another user's daemon, whenever that needs them."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from tiercache._base.identity import Identity
from tiercache._client.channel import Channel, DisconnectedError
from tiercache._origins import guest_credentials
from tiercache._protocol import messages, replies
from tiercache.errors import TiercacheError

_RETRY_SECONDS = 0.2

_wanted: dict[object, threading.Event] = {}
os.register_at_fork(after_in_child=_wanted.clear)


def lend(place: object, identity: Identity, connect: Callable[[], Channel | None]) -> None:
    """Have a thread answer the questions of the daemon at `place`. `connect` gives None where none listens."""
    fresh = threading.Event()
    wanted = _wanted.setdefault((place, identity.key), fresh)
    wanted.set()
    if wanted is fresh:
        threading.Thread(
            target=_live, args=(wanted, identity, connect), name="tiercache-credentials", daemon=True
        ).start()


def _live(wanted: threading.Event, identity: Identity, connect: Callable[[], Channel | None]) -> None:
    while wanted.wait():
        wanted.clear()
        try:
            if channel := connect():
                with contextlib.closing(channel):
                    answer = None
                    while True:
                        asked = channel.call(messages.ProvideCredentials(answer), replies.Question)
                        answer = guest_credentials.answer(identity, asked.topic, asked.details)
        except DisconnectedError:  # a daemon that only hung still has this process's other connections
            time.sleep(_RETRY_SECONDS)
            wanted.set()
        except (TiercacheError, OSError):
            pass  # a reader meets the same, and has someone to tell
