"""The checks that need no store: the directory, the daemon, limits, settings, extras and credentials."""

import difflib
import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiercache import _native
from tiercache._base import extras, machine
from tiercache._base.directories import is_anothers
from tiercache._base.identity import Identity
from tiercache._base.settings import Settings, variable
from tiercache._base.stores import logins_in
from tiercache._base.units import GIB, format_size
from tiercache._base.version import __version__
from tiercache._cli.directories import why_no_cache
from tiercache._cli.doctor.findings import Finding
from tiercache._client.client import Client
from tiercache._cost.ledger import LedgerFile
from tiercache._cost.prices import Prices
from tiercache._dashboard.address import Address
from tiercache._peers.fleet import Fleet
from tiercache.errors import ConfigError, TiercacheError

EXTRAS = {
    "torch": ("torch",),
    "gcs": ("google.auth", "requests"),
    "azure": ("azure.identity",),
    "fsspec": ("fsspec",),
    "parquet": ("pyarrow",),
    "delta": ("deltalake", "pyarrow"),
    "hdf5": ("h5py",),
    "tfrecord": ("google_crc32c", "google.protobuf"),
    "zstd": ("zstandard",),
    "mds": ("cramjam", "zstandard"),
    "litdata": ("pyarrow", "zstandard"),
    "audio": ("soundfile", "soxr"),
    "video": ("av",),
    "safetensors": ("safetensors",),
    "tiff": ("tifffile", "imagecodecs"),
    "heif": ("pillow_heif",),
}
_INTERPRETER_BYTES = 200_000_000
_ENOUGH_DESCRIPTORS = 1024

Status = dict[str, Any]


def has_extra(name: str) -> bool:
    return all(map(extras.is_installed, EXTRAS[name]))


def directory(settings: Settings, status: Status | None) -> Finding:
    path, nearest = settings.dir, machine.nearest_existing(settings.dir)
    another = "Set TIERCACHE_DIR to a directory of your own, on a local disk."
    if status and (status["dir"] != str(path) or is_anothers(path)):
        return Finding("directory", "ok", f"the daemon keeps its cache in {status['dir']}")
    if not nearest.is_dir():
        return Finding("directory", "problem", f"{nearest} is a file, not a directory", another)
    if is_anothers(path) or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding("directory", "problem", f"this user cannot write to {nearest}", another)
    if kind := machine.network_filesystem(path):
        return Finding("directory", "problem", f"{path} is on a network filesystem ({kind})", another)
    try:
        LedgerFile(path).entries()
    except TiercacheError as error:
        return Finding("directory", "problem", str(error))
    free_bytes = shutil.disk_usage(nearest).free
    if reason := why_no_cache(settings):
        text = f"{reason}; the first job starts a new cache there, with {format_size(free_bytes)} free"
        if reason.endswith("does not exist"):  # and nothing like it does, as on a new machine
            return Finding("directory", "ok", text)
        return Finding("directory", "advice", text, "If you meant a cache that exists, check the directory's name.")
    return Finding("directory", "ok", f"{path} is local and writable, with {format_size(free_bytes)} free")


def daemon(client: Client) -> tuple[Finding, Status | None]:
    """The finding, and the status of a daemon that answers."""
    settings = client.settings
    try:
        status = client.status()
    except TiercacheError as error:
        remedy = "Jobs will read without the node's cache. If the daemon is yours, `tiercache stop` ends it."
        return Finding("daemon", "problem", str(error), remedy), None
    if status is None and not settings.autostart:
        text = f"none listens at {settings.socket_path}, and TIERCACHE_AUTOSTART is off"
        return Finding("daemon", "problem", text, "Start one with `tiercache serve`, or check TIERCACHE_SOCKET."), None
    if status is None:
        return Finding("daemon", "ok", "none is running; the first job starts one"), None
    if status["version"] != __version__:
        text = f"it is version {status['version']}, and this is {__version__}"
        return Finding("daemon", "advice", text, "Run `tiercache stop`, and the next job starts a new one."), status
    dashboard = f"; its dashboard is at {status['dashboard_url']}" if status["dashboard_url"] else ""
    return Finding("daemon", "ok", f"process {status['pid']} answers{dashboard}"), status


def _ram(limit_bytes: int) -> Finding:
    memory_bytes = machine.memory_bytes()
    text = f"the RAM limit is {format_size(limit_bytes)}, of {format_size(memory_bytes)} of memory"
    if limit_bytes + _INTERPRETER_BYTES <= memory_bytes:
        return Finding("limits", "ok", text)
    remedy = f"Lower TIERCACHE_RAM_LIMIT, such as to {memory_bytes >> 22}MiB: the daemon and the job need memory too."
    return Finding("limits", "problem", text, remedy)


def _disk(path: Path, limit_bytes: int | None) -> Finding:
    if limit_bytes == 0:
        remedy = "Unless the data fits in RAM, set TIERCACHE_DISK_LIMIT above 0, and `tiercache stop` a running daemon."
        return Finding("limits", "advice", "the disk tier is off, so nothing outlasts the daemon", remedy)
    cached_bytes = machine.allocated_bytes(path.glob("cache-v1/**/*"))
    room_bytes = shutil.disk_usage(machine.nearest_existing(path)).free + cached_bytes
    limit_bytes = limit_bytes or room_bytes // 2
    text = f"the disk limit is {format_size(limit_bytes)}, and the disk has room for {format_size(room_bytes)}"
    move = "free some space, or put TIERCACHE_DIR on a larger disk."
    if limit_bytes > room_bytes:
        return Finding("limits", "problem", text, f"Lower TIERCACHE_DISK_LIMIT, {move}")
    if room_bytes < GIB:
        return Finding("limits", "advice", text, f"That holds little data: {move}")
    return Finding("limits", "ok", text)


def limits(settings: Settings, status: Status | None) -> Iterator[Finding]:
    asked = {"ram": settings.ram_limit, "disk": settings.disk_limit}
    actual = {tier: status[tier]["limit_bytes"] for tier in asked} if status else asked
    for tier, limit_bytes in actual.items():
        if (wanted := asked[tier]) not in (None, limit_bytes):
            name, sizes = variable(f"{tier}_limit"), [format_size(size or 0) for size in (wanted, limit_bytes)]
            text = f"{name} is {sizes[0]} here, but the running daemon has {sizes[1]}"
            yield Finding("limits", "problem", text, "Run `tiercache stop`, and the next job starts one as you set it.")
    # Another user's or another container's daemon has memory and a disk that this process cannot see.
    if not status or (status["dir"] == str(settings.dir) and not is_anothers(settings.dir)):
        yield _ram(actual["ram"] or machine.memory_bytes() // 4)
        yield _disk(settings.dir, actual["disk"])
    if (descriptors := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _ENOUGH_DESCRIPTORS:
        text = f"a process may open only {descriptors} files, which limits the requests in flight"
        yield Finding("limits", "advice", text, "Raise `ulimit -Hn` to 4096 or more.")


def other_settings(settings: Settings, status: Status | None) -> Iterator[Finding]:
    """Yield a finding for each misspelt variable, and for a setting that would keep a daemon from starting."""
    known = [*map(variable, Settings.model_fields), "TIERCACHE_CONFIG"]
    for name in sorted(name for name in os.environ if name.startswith("TIERCACHE_") and name not in known):
        close = difflib.get_close_matches(name, known, 1, 0.8)
        yield Finding("settings", "advice", f"{name} is no setting", f"Use {close[0]}." if close else "Unset it.")
    try:
        Prices(settings.prices, settings.network)
        if not status and settings.listen and (address := Address.parse(settings.listen)):
            address.listen().close()
        if settings.has_peers and not status:
            Fleet(settings, lambda _: None)
    except ConfigError as error:
        yield Finding("settings", "problem", f"no daemon can start: {error}")
    if settings.has_peers and status and "peers" not in status:
        text = "peers are set here, but the running daemon has none"
        yield Finding("settings", "problem", text, "Run `tiercache stop`, and the next job starts one as you set it.")


def installed_extras() -> Finding:
    installed = [name for name in EXTRAS if has_extra(name)]
    absent = [name for name in EXTRAS if name not in installed]
    text = f"installed: {', '.join(installed) or 'none'}"
    return Finding("extras", "ok", text + (f"; not installed: {', '.join(absent)}" if absent else ""))


def c_module() -> Finding:
    from tiercache._decoders.images import jpeg  # it loads Pillow

    if _native.compiled is None:
        text = "the C module is not built, so Pillow decodes and resizes images, at about half the speed"
        remedy = "Install a C compiler and Python's headers, then reinstall tiercache with pip's --no-cache-dir."
        return Finding("native", "advice", text, remedy)
    text = f"the C module is built, and uses its {'AVX2' if _native.compiled.has_avx2() else 'portable'} loops"
    if not jpeg.has_library():
        text += ", but this Pillow has no libjpeg-turbo that it can call, so JPEGs are decoded whole"
        return Finding("native", "advice", text, "Install Pillow from PyPI or conda-forge.")
    return Finding("native", "ok", text)


def credential_sources(settings: Settings) -> Finding:
    """Report which credentials are configured, without using the network or showing a secret."""
    import botocore.exceptions
    import botocore.session

    environment = os.environ
    if settings.no_sign_request:
        return Finding("credentials", "ok", "requests are not signed, so only public data can be read")
    if environment.get("AWS_ACCESS_KEY_ID") and not environment.get("AWS_SECRET_ACCESS_KEY"):
        return Finding("credentials", "problem", "AWS_ACCESS_KEY_ID is set alone", "Set AWS_SECRET_ACCESS_KEY too.")
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_WEB_IDENTITY_TOKEN_FILE"):
        if (path := environment.get(name)) and not os.access(os.path.expanduser(path), os.R_OK):
            return Finding("credentials", "problem", f"{name} names no file that can be read", "Mend it, or unset it.")
    try:
        botocore.session.Session(profile=settings.profile).get_scoped_config()
    except botocore.exceptions.BotoCoreError as error:
        return Finding("credentials", "problem", str(error), "Check AWS_PROFILE, --profile and the files in ~/.aws.")
    found = [name for name in Identity(dict(environment)).choices if not re.search("ENDPOINT|HOST", name)]
    found += [f"~/{file}" for file in logins_in(os.path.expanduser("~"))]
    text = f"found {', '.join(found)}" if found else "none are set here, but a cloud machine may have an identity"
    return Finding("credentials", "ok", f"{text}; give a URL to try them")
