"""Asking the daemon what it holds, and to erase some of that. Neither makes a request to a store."""

from collections.abc import Sequence

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.strings import Strings
from tiercache._client.connector import Connector
from tiercache._protocol import messages


def selection(urls: Strings, globs: Sequence[tuple[str, str]]) -> ArrayFile:
    """The file that `engine.selection.Selection` reads."""
    return ArrayFile.build({"globs": globs}, urls.store("urls"))


def held(connector: Connector, selected: ArrayFile | None) -> messages.Contents:
    request, fd = messages.GetContents(selected is None), selected.fd if selected else None
    return connector.run(lambda channel: channel.call(request, messages.Contents, fd))


def evict(connector: Connector, selected: ArrayFile | None) -> int:
    """Erase what is selected, or everything, and return the bytes freed."""
    request, fd = messages.Evict(selected is None), selected.fd if selected else None
    return connector.run(lambda channel: channel.call(request, messages.Counts, fd)).values[0]
