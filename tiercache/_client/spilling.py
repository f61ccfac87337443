"""Writing large tables to the daemon's disk tier while a dataset is opened, so that they take no memory here."""

import contextlib
from collections.abc import Iterator

from tiercache._base import arrayfile
from tiercache._base.arrayfile import ArrayContents
from tiercache._base.units import MIB
from tiercache._client.channel import Channel
from tiercache._client.connector import Connector
from tiercache._protocol import messages, replies

_MESSAGE_BYTES = 2 * MIB


def _send(channel: Channel, contents: ArrayContents) -> int | None:
    try:
        if not channel.call(messages.CreateFile(contents.size_bytes), replies.Counts).values[0]:
            return None
        for offset, data in contents.chunks():
            for at in range(0, len(data), _MESSAGE_BYTES):
                request = messages.WriteFile(offset + at, bytes(data[at : at + _MESSAGE_BYTES]))
                if not channel.call(request, replies.Counts).values[0]:
                    return None
        return channel.call_for_file(messages.FinishFile(), replies.Done)[1]
    except BaseException:
        channel.close()  # which gives the room back
        raise


@contextlib.contextmanager
def through(connector: Connector) -> Iterator[None]:
    # An engine in this process may keep a copy of the context, which must not keep the connector's channels open.
    connectors = [connector]

    def spill(contents: ArrayContents) -> int | None:
        return connectors[0].run(lambda channel: _send(channel, contents)) if connectors else None

    token = arrayfile.spill.set(spill)
    try:
        yield
    finally:
        arrayfile.spill.reset(token)
        connectors.clear()


def keep_in_memory() -> None:
    """Spill nothing for the rest of the present `through` block, because its tables hold secrets."""
    arrayfile.spill.set(None)
