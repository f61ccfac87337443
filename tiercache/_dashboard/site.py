"""The daemon's HTTP side."""

from collections.abc import Callable
from typing import Any

from tiercache._engine.engine import Engine


class Site:
    """`status` gives what `tiercache status --json` prints."""

    def __init__(self, engine: Engine, status: Callable[[], dict[str, Any]]) -> None:
        self._engine, self._status = engine, status

    async def start(self) -> str | None:
        """Listen, and return the dashboard's URL."""
        return None

    def drain(self) -> None:
        """The daemon is stopping, so it is no longer ready."""

    async def close(self) -> None:
        """Stop listening."""
