"""S3's XML documents, and its errors. No I/O."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from xml.sax.saxutils import escape

from tiercache.errors import AccessError, ConfigError, NotFoundError, SpendingCapError, TiercacheError

_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_CONTROLS = re.compile(r"[\x00-\x1f]")


class S3Error(Exception):
    """A request's failure, as S3 would report it. `fields` are further elements of the error's document."""

    def __init__(self, status: int, code: str, message: str, **fields: object) -> None:
        super().__init__(message)
        self.status, self.code, self.fields = status, code, fields
        self.headers: dict[str, str] = {}

    @classmethod
    def of(cls, error: TiercacheError, missing: str = "NoSuchKey") -> "S3Error":
        """Translate the cache's error. Clients retry a 5xx, so whatever would only fail again is a 4xx."""
        text = f"tiercache: {error}"
        if isinstance(error, NotFoundError):
            return cls(404, missing, text)
        if isinstance(error, AccessError | SpendingCapError):
            is_archived = re.search(r"\(\d+ (InvalidObjectState|BlobArchived)\)", text)
            return cls(403, "InvalidObjectState" if is_archived else "AccessDenied", text)
        if isinstance(error, ConfigError) or re.search(r" answered 4\d\d\b.* for ", text):
            return cls(400, "InvalidRequest", text)
        return cls(503, "ServiceUnavailable", text)

    def document(self, resource: str) -> bytes:
        body = elements({"Code": self.code, "Message": self, **self.fields, "Resource": resource})
        return f"{_DECLARATION}<Error>{body}</Error>".encode(errors="replace")


def _text(value: object) -> str:
    return _CONTROLS.sub(lambda match: f"&#x{ord(match[0]):x};", escape(str(value)))


def elements(fields: Mapping[str, object]) -> str:
    """Return an element for each value that is not None."""
    return "".join(f"<{name}>{_text(value)}</{name}>" for name, value in fields.items() if value is not None)


def groups(name: str, members: Iterable[Mapping[str, object]]) -> str:
    return "".join(f"<{name}>{elements(fields)}</{name}>" for fields in members)


def document(root: str, body: str) -> bytes:
    return f'{_DECLARATION}<{root} xmlns="{_NAMESPACE}">{body}</{root}>'.encode()


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
