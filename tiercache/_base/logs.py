"""The daemon's log."""

import logging
import logging.handlers

from tiercache._base.settings import Settings
from tiercache._base.units import KIB

_FILE_BYTES = 128 * KIB


def configure(settings: Settings, *, to_file: bool) -> None:
    """Log to stderr, or to a bounded `daemon.log` in the directory."""
    logging.raiseExceptions = False  # a full disk must not turn each message into another
    handler: logging.Handler = logging.StreamHandler()
    if to_file:
        handler = logging.handlers.RotatingFileHandler(settings.dir / "daemon.log", "a", _FILE_BYTES, 1, delay=True)
    logging.basicConfig(
        handlers=[handler], level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True
    )
