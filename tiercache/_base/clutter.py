"""The files that tools leave beside data."""

import re

_CLUTTER = re.compile(
    r"/(?:(?:\.git|\.ipynb_checkpoints|__MACOSX|_temporary)/"
    r"|(?:\._[^/]*|\.DS_Store|\.git\w+|\.keep|_SUCCESS|_committed_\d+|_started_\d+|Thumbs\.db|desktop\.ini"
    r"|(?i:readme(?:\.(?:md|markdown|txt|rst|html))?))$)"
)
_CLUTTER_ENDINGS = (".crc", "_$folder$", ".tiercache")


def is_clutter(key: str) -> bool:
    """Say whether tools leave such things beside data."""
    return key.endswith(_CLUTTER_ENDINGS) or _CLUTTER.search("/" + key) is not None
