"""What this machine or container offers: memory, cores and local storage."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from tiercache.errors import ConfigError

_PROCESS = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")
_NETWORK_FILESYSTEMS = re.compile(
    r"nfs\d?|cifs|smb3?|lustre|ceph|gpfs|beegfs|wekafs|panfs|afs|glusterfs"
    r"|fuse\.(sshfs|s3fs|gcsfuse|juicefs|glusterfs|ceph-fuse|rclone)"
)


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _cgroup_folders(controller: str) -> set[Path]:
    """Return the folders of this process's control groups and of all those above them, in cgroup v1 and v2."""
    groups = {"": Path("/"), controller: Path("/")}
    # For each mount point: its controller, or none for v2, and the group that it shows. A container sees only its own.
    mounts = {_CGROUPS: ("", Path("/")), _CGROUPS / controller: (controller, Path("/"))}
    with contextlib.suppress(OSError):
        for line in (_PROCESS / "cgroup").read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), Path(group))
        for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
            mount, _, filesystem = line.partition(" - ")
            root, point = (Path(field.replace("\\040", " ")) for field in mount.split()[3:5])
            kind, *_, options = filesystem.split()
            if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
                mounts[point] = ("" if kind == "cgroup2" else controller, root)
    folders = set(mounts)
    for point, (name, root) in mounts.items():
        if groups[name].is_relative_to(root):
            below = groups[name].relative_to(root)
            folders |= {point / path for path in (below, *below.parents)}
    return folders


def memory_bytes() -> int:
    """Return physical memory, or the tightest cgroup limit over this process where that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def core_count() -> int:
    """The cores that this process may run on, or the tightest cgroup quota over it, rounded up, where that is lower."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:  # no quota is written as `max` in v2, and as -1 in v1
            limits.append(-(-quota[0] // quota[1]))
    return min(limits)


def network_filesystem(path: Path, mounts: Path = Path("/proc/self/mounts")) -> str | None:
    """Return the type of the network filesystem that holds `path`, or None where it is local."""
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
    """Return the user's cache directory where it is local and writable, else a checked one in /var/tmp."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if base.is_absolute() and os.access(nearest_existing(base), os.W_OK) and not network_filesystem(base):
        return base / "tiercache"
    fallback = Path(f"/var/tmp/tiercache-{os.getuid()}")
    with contextlib.suppress(OSError):
        fallback.mkdir(mode=0o700)
    with contextlib.suppress(FileNotFoundError):
        found = fallback.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise ConfigError(f"{fallback} belongs to another user: set TIERCACHE_DIR to a local directory")
    return fallback


def nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if os.path.exists(one))


def allocated_bytes(paths: Iterable[Path]) -> int:
    """Return the room that these files take. Any that cannot be looked at, as after an eviction, take none."""
    size_bytes = 0
    for path in paths:
        with contextlib.suppress(OSError):
            size_bytes += path.stat().st_blocks * 512
    return size_bytes
