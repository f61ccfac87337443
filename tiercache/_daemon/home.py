"""The daemon's hold on its directory: the lock that makes it the only one, and the socket."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path

from tiercache._base.directories import prepare_directory
from tiercache._base.settings import Settings
from tiercache._protocol import sockets
from tiercache.errors import ConfigError, DaemonError


class TakenError(DaemonError):
    """Another daemon has the directory."""


def _identity_of(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = path.stat()
        return found.st_dev, found.st_ino
    return None


class Home:
    """The kernel drops the lock when the process dies, so nothing needs cleaning up."""

    def __init__(self, settings: Settings) -> None:
        self._directory, self._gid = settings.dir, sockets.group_id(settings.group)
        if self._gid is not None and os.geteuid() != 0 and self._gid not in (os.getegid(), *os.getgroups()):
            raise ConfigError(f"this user is not in the group {settings.group}: join it, or change TIERCACHE_GROUP")
        prepare_directory(settings.dir)
        self._lock_path, self._socket_path = settings.dir / "daemon.lock", settings.socket_path
        try:
            with contextlib.ExitStack() as undo:
                self._lock = os.open(self._lock_path, os.O_CREAT | os.O_RDWR, 0o600)
                undo.callback(os.close, self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock_identity = _identity_of(self._lock_path)
                self.listen()
                undo.pop_all()
        except BlockingIOError:
            raise TakenError(f"a daemon already serves {settings.dir}: see `tiercache status`") from None
        except OSError as error:
            raise DaemonError(
                f"cannot serve at {self._socket_path} ({error.strerror or error}): "
                "check TIERCACHE_DIR and TIERCACHE_SOCKET"
            ) from None

    def listen(self) -> None:
        path = self._socket_path
        ours = [folder for folder in path.parents if folder == self._directory or not folder.exists()]
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with sockets.address(path) as name:
            if os.path.lexists(path):
                if not stat.S_ISSOCK(path.lstat().st_mode):
                    raise ConfigError(f"{path} exists and is not a socket: set TIERCACHE_SOCKET to another path")
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.setblocking(False)
                    if not probe.connect_ex(name):
                        raise TakenError(f"a daemon of another directory listens at {path}")
                path.unlink()
            self.listener = socket.socket(socket.AF_UNIX)
            self.listener.bind(name)
        path.chmod(0o600)
        if self._gid is not None:
            os.chown(path, -1, self._gid)
            path.chmod(0o660)
            for folder in ours:  # the group may pass through to the socket, and list or open nothing else
                if not (found := folder.stat()).st_mode & stat.S_IXOTH and os.geteuid() in (found.st_uid, 0):
                    folder.chmod(0o710)
                    os.chown(folder, -1, self._gid)
        self.listener.listen(1024)
        self.listener.setblocking(False)
        self._socket_identity = _identity_of(path)

    @property
    def has_lock(self) -> bool:
        return _identity_of(self._lock_path) == self._lock_identity

    @property
    def has_socket(self) -> bool:
        return _identity_of(self._socket_path) == self._socket_identity

    def stop_listening(self) -> None:
        if self.has_socket:
            with contextlib.suppress(OSError):  # the next daemon replaces it
                self._socket_path.unlink()
        self._socket_identity = (-1, -1)
        self.listener.close()

    def close(self) -> None:
        self.stop_listening()
        os.close(self._lock)
