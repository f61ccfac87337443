"""Choosing the rows of a table, and adding up those that are left out. No I/O."""

import heapq
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tiercache._cost.usage import Usage

MAX_ROWS = 50
_LATEST_SHARE = 5


_USAGE_KEYS: dict[str, Callable[[Usage], float]] = {
    "hit_rate": lambda usage: (usage.ram_bytes + usage.disk_bytes) / usage.served_bytes if usage.served_bytes else -1,
    "served": lambda usage: usage.served_bytes,
    "fetched": lambda usage: usage.bytes,
    "cost": lambda usage: usage.cost_usd,
    "saved": lambda usage: usage.baseline_usd - usage.cost_usd,
}


@dataclass(frozen=True)
class TableView:
    """How the page wants a table: sorted by which column, which way, and with how many rows."""

    column: str = "cost"
    is_ascending: bool = False
    most: int = MAX_ROWS

    @classmethod
    def parse(cls, text: str) -> "TableView":
        """Read a text like `cost.down.50`. Anything else gives the default."""
        match text.split("."):
            case [column, "up" | "down" as way, most] if len(most) < 4 and most.isdecimal():
                return cls(column, way == "up", max(1, min(int(most), MAX_ROWS)))
        return cls()


@dataclass(frozen=True)
class PageTable:
    """Every name that a table could show, with its last use, and the ledger's counts for those that have any.

    `keys` sort by the columns that are particular to this table.
    """

    last_uses: Mapping[str, str]
    usages: Mapping[str, Usage]
    keys: Mapping[str, Callable[[str], Any]]

    def usage(self, name: str) -> Usage:
        return self.usages.get(name) or Usage()

    def chosen(self, view: TableView, urgent: Collection[str] = ()) -> list[str]:
        """Return the names to show, in order. The urgent ones and the few latest are among them, wherever they rank."""
        keys = {"name": str.casefold, "seen": self.last_uses.__getitem__, **self.keys}
        of_usage = _USAGE_KEYS.get(view.column, _USAGE_KEYS["cost"])
        key = keys.get(view.column) or (lambda name: of_usage(self.usage(name)))
        ranked = sorted(sorted(self.last_uses), key=key, reverse=not view.is_ascending)
        latest = heapq.nlargest(view.most // _LATEST_SHARE, ranked, self.last_uses.__getitem__)
        shown = set(list(dict.fromkeys([*urgent, *latest, *ranked[: view.most]]))[: view.most])
        return [name for name in ranked if name in shown]

    def rest(self, shown: Collection[str]) -> dict[str, Any] | None:
        """Return one row for all the others, so that the rows add up to the totals."""
        if not (others := self.last_uses.keys() - set(shown)):
            return None
        return {
            "count": len(others),
            "usage": Usage.sum(map(self.usage, others)).summary(),
            "last_use": max(map(self.last_uses.__getitem__, others)),
        }
