"""What one check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """With "advice", jobs work but could do better. With "problem", something will fail or not be as it was set."""

    check: str
    status: Literal["ok", "advice", "problem"]
    text: str
    remedy: str = ""
