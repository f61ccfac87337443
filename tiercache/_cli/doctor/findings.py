"""What one check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One check's result. With "advice", jobs could do better. With "problem", something will fail or be ignored."""

    check: str
    status: Literal["ok", "advice", "problem"]
    text: str
    remedy: str = ""
