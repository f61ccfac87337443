"""Room on the disk tier for whole copies of objects, which clients write and open by path."""

import contextlib
import fcntl
import re
import secrets
import shutil
from pathlib import Path

from tiercache._base.urls import without_query
from tiercache._tiers.disk import DiskTier

_NAME = re.compile(r"copy-[0-9a-f]{16}-([0-9]+)")
_OWNER = ".owner"


class LocalFiles:
    """Each copy has a folder of its own. The client locks a file there for as long as it uses it.

    The folder's name has the room that was lent, since the next daemon may find the copy half written. The
    locked file has the object's URL.
    """

    def __init__(self, disk: DiskTier) -> None:
        self._disk, self._directory = disk, disk.directory / "local"
        self._sizes: dict[Path, int] = {}
        self._lent: set[Path] = set()
        with contextlib.suppress(OSError):
            for folder in self._directory.iterdir():
                if named := _NAME.fullmatch(folder.name):
                    self._sizes[folder] = int(named[1])
        self.sweep()

    async def lend(self, size_bytes: int, url: str) -> Path | None:
        """Return the file to lock, in an empty folder with room for a copy; or None where there is no room."""
        if sum(self._sizes.values()) + size_bytes > self._disk.limit_bytes // 2 or not self._disk.is_writable:
            return None
        room_bytes = size_bytes + 4 * 4096
        folder = self._directory / f"copy-{secrets.token_hex(8)}-{room_bytes}"
        self._sizes[folder] = room_bytes
        self._lent.add(folder)
        self._disk.set_overhead("local", sum(self._sizes.values()))
        try:
            await self._disk.flushed()
            self._disk.set_overhead("local", sum(self._sizes.values()))
            if self._disk.pool.used_bytes > self._disk.pool.capacity_bytes:
                raise OSError("segments that are being written cannot give way yet")
            await self._disk.in_order(lambda: folder.mkdir(mode=0o700, parents=True))
            (folder / _OWNER).touch(0o600)
            (folder / _OWNER).write_text(without_query(url), "utf-8")
        except BaseException as error:
            self.take_back(folder / _OWNER)
            if isinstance(error, OSError):
                return None
            raise
        return folder / _OWNER

    def take_back(self, lock: Path) -> None:
        self._lent.discard(lock.parent)
        self.sweep()

    def in_use(self) -> list[str]:
        """Return the URLs of the copies that cannot be deleted yet. A copy from release 0.1.0 has an empty URL."""
        self.sweep()
        urls = []
        for folder in self._sizes:
            with contextlib.suppress(FileNotFoundError):
                if any(path.name != _OWNER for path in folder.iterdir()):
                    urls.append((folder / _OWNER).read_text("utf-8"))
        return urls

    def sweep(self) -> None:
        """Delete the copies that nobody has locked. One may outlive the daemon that lent its room."""
        for folder in self._sizes.keys() - self._lent:
            try:
                with open(folder / _OWNER) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:
                pass
            shutil.rmtree(folder, ignore_errors=True)
            del self._sizes[folder]
        self._disk.set_overhead("local", sum(self._sizes.values()))
