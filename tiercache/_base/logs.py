"""The daemon's log: text for people, or one JSON object a line."""

import json
import logging
import logging.handlers
import re
from datetime import UTC, datetime

from tiercache._base.settings import Settings
from tiercache._base.units import KIB

_FILE_BYTES = 128 * KIB
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _TextFormatter(logging.Formatter):
    """Escapes control characters, so that a key or a job name can neither forge a line nor control a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().formatMessage(record))


class _JsonFormatter(logging.Formatter):
    """Writes `time`, `level`, `logger` and `message`, then the record's extras, and `exception` if it has one."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        extras = {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS | set(fields)}
        if record.exc_info:
            extras["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields | extras, default=str)


def configure(settings: Settings, *, to_file: bool) -> None:
    """Log to stderr, or to a bounded `daemon.log` in the directory."""
    logging.raiseExceptions = False  # a full disk must not turn each message into another
    handler: logging.Handler = logging.StreamHandler()
    if to_file:
        handler = logging.handlers.RotatingFileHandler(
            settings.dir / "daemon.log", "a", _FILE_BYTES, 1, "utf-8", delay=True, errors="backslashreplace"
        )
    is_json = settings.log_format == "json"
    handler.setFormatter(_JsonFormatter() if is_json else _TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.INFO, force=True)
    logging.captureWarnings(True)
