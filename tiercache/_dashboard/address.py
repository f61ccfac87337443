"""Where the HTTP side listens, and which Host headers it answers there."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from tiercache.errors import ConfigError

_LOOPBACK = "127.0.0.1"
_LISTEN = re.compile(r"(?:(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]*)):)?(?P<port>[0-9]{1,5})")
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]{1,5})?")
_REMEDIES = {
    errno.EADDRINUSE: "stop what listens there, or choose another port (0 takes a free one)",
    errno.EACCES: "choose a port above 1023",
}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Address:
    """Where to listen. An empty host is every interface, and port 0 lets the kernel pick one."""

    host: str
    port: int

    @classmethod
    def parse(cls, listen: str | None) -> "Address | None":
        """Return the address that the `listen` setting names, or None for `off`."""
        text = (listen or "0").strip().lower()
        if text == "off":
            return None
        match = _LISTEN.fullmatch(text)
        if not match or int(match["port"]) > 65535:
            raise ConfigError(
                f"TIERCACHE_LISTEN (--listen) cannot be {listen!r}: write a host and a port, such as "
                "127.0.0.1:9477, [::1]:9477, or :9477 for every interface; or off"
            )
        host = match["v6"] or match["name"]
        return cls(_LOOPBACK if host is None else host, int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        """Return a listening socket, or raise `ConfigError`."""
        try:
            if self.host in ("", "::") and socket.has_dualstack_ipv6():
                return socket.create_server(("::", self.port), family=socket.AF_INET6, dualstack_ipv6=True)
            found = socket.getaddrinfo(self.host or "0.0.0.0", self.port, type=socket.SOCK_STREAM)
            family, *_, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            return socket.create_server(target, family=family)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else str(error)
            remedy = _REMEDIES.get(number, "name an address of this machine")
            raise ConfigError(f"cannot listen at {self} ({cause}): in TIERCACHE_LISTEN (--listen), {remedy}") from None

    def listen_as_before(self, port_file: Path) -> socket.socket:
        """Listen on the port that the file remembers if that is free, and otherwise on a new one, which is saved."""
        with contextlib.suppress(OSError, ValueError):
            if 1024 <= (port := int(port_file.read_text())) <= 65535:
                return Address(self.host, port).listen()
        listener = self.listen()
        with contextlib.suppress(OSError):
            port_file.write_text(f"{listener.getsockname()[1]}\n")
        return listener

    def url(self, bound: "Address") -> str:
        """Return the URL by which this machine reaches the socket, with no slash at its end."""
        host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(bound.host, bound.host) if self.host else _LOOPBACK
        return f"http://{Address(host, bound.port)}"

    def answers(self, bound: "Address", host_header: str) -> bool:
        """Say whether to serve this Host header. On loopback, other names are refused, to stop DNS rebinding.

        Any port will do, since tunnels change it.
        """
        if not _is_loopback(bound.host):
            return True
        match = _HOST.fullmatch(host_header.strip().lower())
        name = (match["v6"] or match["name"]) if match else None
        return name is not None and (name in ("localhost", self.host) or _is_loopback(name))
