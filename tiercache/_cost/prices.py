"""What a request costs. No I/O but for reading the price files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiercache._base.settings import read_toml
from tiercache._base.units import GIB, KIB
from tiercache.errors import ConfigError

# Free bytes still take time: this many take 3 ms on one connection, a tenth of a request's latency.
_FREE_GAP_BYTES = 256 * KIB

_Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Class(_Strict):
    get: _Price
    list: _Price
    retrieval: _Price = 0


class _Profile(_Strict):
    classes: dict[str, _Class]
    transfer: dict[Literal["same-region", "cross-region", "nat", "internet"], _Price] = {}
    billed_errors: frozenset[int] = frozenset()


class _PriceFile(_Strict):
    version: Literal[1]
    date: str
    use: str | None = None
    profiles: dict[str, _Profile]


@dataclass(frozen=True, slots=True)
class Rate:
    """Dollars for one request, and for one byte, of one storage class on this network."""

    get_usd: float
    list_usd: float
    byte_usd: float
    billed_errors: frozenset[int]

    def request_usd(self, operation: str, status: int) -> float:
        """A status of 0 is a request that got no answer, which the store may well have billed."""
        if status >= 300 and status not in self.billed_errors:
            return 0.0
        return self.list_usd if operation in ("list", "put") else self.get_usd

    @property
    def gap_bytes(self) -> int:
        """The widest gap that costs less to fetch than a second request does."""
        return min(_FREE_GAP_BYTES, int(self.get_usd / self.byte_usd)) if self.byte_usd else _FREE_GAP_BYTES


def _overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _overlay(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


class Prices:
    """The built-in prices, under `choice`: a profile for every store, or a file of changes."""

    def __init__(self, choice: str | None, network: str) -> None:
        table = read_toml(Path(__file__).with_name("prices.toml"))
        if choice in table["profiles"]:
            table["use"] = choice
        elif choice and Path(choice).expanduser().is_file():
            table = _overlay(table, read_toml(Path(choice).expanduser()))
        elif choice:
            names = ", ".join(table["profiles"])
            raise ConfigError(f"TIERCACHE_PRICES cannot be {choice!r}: name a price file, or one of {names}")
        try:
            self._file = _PriceFile.model_validate(table)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise ConfigError(f"{field} in the price file {choice}: {problem['msg']}") from None
        if self._file.use not in (None, *self._file.profiles):
            raise ConfigError(f"use in the price file {choice}: there is no profile {self._file.use!r}")
        for name, profile in self._file.profiles.items():
            if "STANDARD" not in profile.classes:
                raise ConfigError(f"profiles.{name}.classes in the price file {choice}: STANDARD is missing")
        self.network = network
        self.date = self._file.date
        self._rates: dict[tuple[str | None, str], Rate] = {}

    def is_guess(self, profile: str | None) -> bool:
        """Whether a store that names this profile is priced as S3 Standard for want of better."""
        return profile is None and self._file.use is None

    def rate(self, profile: str | None, storage_class: str = "STANDARD") -> Rate:
        if (profile, storage_class) not in self._rates:
            chosen = self._file.profiles[self._file.use or profile or "s3"]
            prices = chosen.classes.get(storage_class, chosen.classes["STANDARD"])
            transfer = {str(name): price for name, price in chosen.transfer.items()}.get(self.network, 0)
            self._rates[profile, storage_class] = Rate(
                prices.get / 1000,
                prices.list / 1000,
                (prices.retrieval + transfer) / GIB,
                chosen.billed_errors,
            )
        return self._rates[profile, storage_class]
