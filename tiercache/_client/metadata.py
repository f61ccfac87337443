"""Array files from the daemon: listings, and the files that clients make for each other."""

import contextlib
from collections.abc import Callable

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectTable
from tiercache._base.progress import progress
from tiercache._client import freshness
from tiercache._client.channel import Channel, DisconnectedError
from tiercache._client.connector import Connector
from tiercache._protocol import messages
from tiercache.errors import DatasetError


def listing(connector: Connector, prefix: str) -> ObjectTable:
    """The objects whose URLs start with `prefix`, sorted."""
    return ObjectTable.load(listing_file(connector, prefix).arrays)


def listing_file(connector: Connector, prefix: str) -> ArrayFile:
    """The table of `listing`, whose metadata also has the `empty_folders` under the prefix."""
    request = messages.List(prefix, freshness.asked_after(prefix))

    def ask(channel: Channel) -> int | None:
        with progress(f"listing {prefix}", None, " objects") as bar:
            channel.on_progress = lambda count: bar.update(count - bar.n)  # type: ignore[assignment]
            try:
                return channel.call_for_file(request, messages.Done)[1]
            finally:
                channel.on_progress = None

    fd = connector.run(ask)
    assert fd is not None
    file = ArrayFile(fd, prefix)
    freshness.note_used(prefix, file.meta.get("asked_at", 0.0))
    return file


def endpoints(connector: Connector, objects: ObjectTable) -> str:
    """What tells these objects' stores from others with the same bucket names. It belongs in a file's name."""
    request = messages.GetEndpoints([root for root, _ in objects.roots()])
    return connector.run(lambda channel: channel.call(request, messages.Done)).text


def _ask(channel: Channel, name: str, only_look: bool) -> ArrayFile | None:
    fd = channel.call_for_file(messages.GetFile(name, only_look), messages.Done)[1]
    with contextlib.suppress(DatasetError):  # a damaged file is made again
        return None if fd is None else ArrayFile(fd, name)
    return None


def look(connector: Connector, name: str) -> ArrayFile | None:
    return connector.run(lambda channel: _ask(channel, name, only_look=True))


def put(connector: Connector, name: str, file: ArrayFile) -> None:
    connector.run(lambda channel: channel.call(messages.Put(name), messages.Done, file.fd))


def once(connector: Connector, name: str, make: Callable[[], ArrayFile]) -> ArrayFile:
    """The file of this name. Where there is none, one client of the node makes it while the others wait."""
    for attempt in connector.attempts():
        with attempt, connector.heartbeat(), connector.borrowed() as channel:
            file = _ask(channel, name, only_look=False)
            if file is not None:
                return file
            try:
                file = make()
            except BaseException:
                channel.close()  # which ends the claim
                raise
            with contextlib.suppress(DisconnectedError):
                channel.call(messages.Put(name), messages.Done, file.fd)
                # The stored copy is shared with the node's other processes, and can be paged out.
                file = _ask(channel, name, only_look=True) or file
            return file
    raise AssertionError("the last attempt raises")
