"""The nodes' addresses: a list, or one DNS name that has them all."""

import asyncio
import contextlib
import ipaddress
import re
import socket
from typing import NamedTuple

from tiercache.errors import ConfigError

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]*))(?::(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    """A node. Its text is the name by which all nodes place blocks on it."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host)
        return None


def _parse(text: str, default_port: int | None) -> Address | None:
    match = _ADDRESS.fullmatch(text.strip().lower())
    if not match or (port := int(match["port"]) if match["port"] else default_port) is None or port > 65535:
        return None
    address = Address(match["v6"] or match["name"], port)
    return Address(str(address.ip or address.host), port)


def parse_listen(text: str | None) -> Address:
    if (address := _parse(text or "", None)) is None:
        problem = f"TIERCACHE_PEER_LISTEN cannot be {text!r}" if text else "peers need TIERCACHE_PEER_LISTEN"
        raise ConfigError(f"{problem}: write this node's address, such as 10.0.0.5:9478, or :9478 for every interface")
    return Address(address.host or "0.0.0.0", address.port)


def parse_peers(text: str, default_port: int) -> list[Address]:
    """Read addresses with commas or white space between them."""
    found = {entry: _parse(entry, default_port) for entry in text.replace(",", " ").split()}
    for entry, address in found.items():
        if not (address and address.host and address.port) or address.host.isdecimal():
            raise ConfigError(
                f"TIERCACHE_PEERS cannot have {entry!r}: write a list like node1:9478,node2:9478, or one DNS name"
            )
    return list(dict.fromkeys(filter(None, found.values())))


def is_dns_name(entries: list[Address]) -> bool:
    """Say whether the setting is one name that stands for all of its addresses."""
    return len(entries) == 1 and entries[0].ip is None


async def resolve(name: Address, family: int) -> list[Address]:
    found = await asyncio.to_thread(socket.getaddrinfo, name.host, name.port, family, socket.SOCK_STREAM)
    return sorted({Address(str(target[0]), name.port) for *_, target in found})


def is_this_node(address: Address, listen: Address, bound: Address) -> bool:
    """Say whether an address is plainly this daemon's. Others that are show it when they are first called."""
    if address.port != bound.port:
        return False
    if address.host in (listen.host, bound.host):
        return True
    name = socket.gethostname().lower()
    return bool(bound.ip and bound.ip.is_unspecified) and address.host in (name, name.partition(".")[0])
