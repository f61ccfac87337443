"""What this machine or container offers: memory, cores and local storage."""

import contextlib
import os
import re
import stat
from pathlib import Path

from tiercache.errors import ConfigError

_NETWORK_FILESYSTEMS = re.compile(
    r"nfs\d?|cifs|smb3?|lustre|ceph|gpfs|beegfs|wekafs|panfs|afs|glusterfs"
    r"|fuse\.(sshfs|s3fs|gcsfuse|juicefs|glusterfs|ceph-fuse|rclone)"
)


def _first_numbers(path: str) -> list[int]:
    try:
        return [int(word) for word in Path(path).read_text().split()]
    except (OSError, ValueError):
        return []


def memory_bytes() -> int:
    """Physical memory, or the tightest cgroup limit over this process where that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = {Path("/")}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                groups |= {Path(group), *Path(group).parents}
    for path in groups:
        limits += _first_numbers(f"/sys/fs/cgroup{path}/memory.max")
        limits += _first_numbers(f"/sys/fs/cgroup/memory{path}/memory.limit_in_bytes")
    return min(limits)


def core_count() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _first_numbers("/sys/fs/cgroup/cpu.max")
    return max(1, min(cores, -(-quota[0] // quota[1]))) if len(quota) == 2 else cores


def network_filesystem(path: Path, mounts: Path = Path("/proc/self/mounts")) -> str | None:
    """The type of the network filesystem that holds `path`, or None where it is local."""
    path = path.resolve()
    depth, kind = -1, ""
    with contextlib.suppress(OSError):
        for line in mounts.read_text(errors="replace").splitlines():
            _, point, filesystem = line.split()[:3]
            mount = Path(point.replace("\\040", " "))
            if path.is_relative_to(mount) and len(mount.parts) >= depth:
                depth, kind = len(mount.parts), filesystem
    return kind if _NETWORK_FILESYSTEMS.fullmatch(kind) else None


def default_directory() -> Path:
    """The user's cache directory where it is local and writable, else a checked one in /var/tmp."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    nearest = next(path for path in (base, *base.parents) if os.path.exists(path))
    if base.is_absolute() and os.access(nearest, os.W_OK) and not network_filesystem(base):
        return base / "tiercache"
    fallback = Path(f"/var/tmp/tiercache-{os.getuid()}")
    with contextlib.suppress(OSError):
        fallback.mkdir(mode=0o700)
    with contextlib.suppress(FileNotFoundError):
        found = fallback.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise ConfigError(f"{fallback} belongs to another user: set TIERCACHE_DIR to a local directory")
    return fallback
