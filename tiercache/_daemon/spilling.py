"""A large table that a client is writing to a scratch file.

The client sends the bytes, and gets only a read-only descriptor. So it cannot change a file that others may map.
"""

import asyncio
import contextlib

from tiercache._base.descriptors import Descriptor
from tiercache._daemon.link import Link
from tiercache._protocol import messages, replies
from tiercache._tiers.scratch import ScratchSpace


async def receive_file(scratch: ScratchSpace, link: Link, size_bytes: int, is_guest: bool) -> None:
    """Answer `CreateFile` and the messages that follow it. A guest gets no room outside the disk tier."""
    file: Descriptor | None = None
    with contextlib.suppress(OSError):
        file = await (scratch.create_on_disk if is_guest else scratch.create)(size_bytes, lambda fd: None)
    while file is not None:
        link.send(replies.Counts([1]))
        request, _ = await link.receive()
        if isinstance(request, messages.FinishFile):
            result = Descriptor(file.read_only())
            link.send(replies.Done(), result.fd)
            return
        if not isinstance(request, messages.WriteFile) or request.offset + len(request.data) > size_bytes:
            raise messages.ProtocolError("CreateFile must be followed by writes within the file, and then FinishFile")
        if not await asyncio.to_thread(file.try_write, request.data, request.offset):
            break
    link.send(replies.Counts([0]))
