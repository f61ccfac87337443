"""Progress on stderr for work that turns out to be long."""

import sys
import threading
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(label: str, total: int | None, unit: str, delay_seconds: float = 1.0) -> "tqdm[NoReturn]":
    """Return a progress bar that appears after `delay_seconds`. A log file gets fewer updates than a terminal."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no watcher thread: clients fork

    Bar.set_lock(threading.RLock())  # the default is shared with forked processes, which may die holding it
    interactive = sys.stderr is not None and sys.stderr.isatty()
    return Bar(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=delay_seconds,
        miniters=1,
        mininterval=0.1 if interactive else max(delay_seconds, 2.0),
        file=sys.stderr,
    )
