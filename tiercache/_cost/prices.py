"""What a request costs. No I/O but for reading the price files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tiercache._base.settings import read_toml
from tiercache._base.units import GIB, KIB
from tiercache.errors import ConfigError

MULTI_REGIONAL = "MULTI_REGIONAL"
"""The class of standard objects in a multi-region bucket of Google's, and how the names of its other classes start."""

# Free bytes still take time: this many take 3 ms on one connection, a tenth of a request's latency.
_FREE_GAP_BYTES = 256 * KIB
_PLAIN_WORDS = {
    "extra_forbidden": "there is no such field; check its spelling and the table that it is under",
    "missing": "it is missing",
    "float_type": "write a number of dollars, such as 0.0004, with no quotes or $",
}

_Price = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
_Transfer = dict[Literal["same-region", "cross-region", "nat", "internet"], _Price]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Class(_Strict):
    get: _Price
    list: _Price
    retrieval: _Price = 0
    transfer: _Transfer = {}


class _Profile(_Strict):
    classes: dict[str, _Class]
    transfer: _Transfer = {}
    billed_errors: frozenset[Annotated[int, Field(ge=300, le=599)]] = frozenset()


class _PriceFile(_Strict):
    version: Literal[1]
    date: Annotated[str, BeforeValidator(str)]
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
        """Return a request's price. One that got no answer has status 0, and is priced, since it may be billed."""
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


def _changes(path: Path) -> dict[str, Any]:
    """Read a user's price file. Stores spell storage classes in several ways, so those become upper case."""
    changes = read_toml(path)
    profiles = changes.get("profiles")
    for profile in profiles.values() if isinstance(profiles, dict) else ():
        if isinstance(profile, dict) and isinstance(profile.get("classes"), dict):
            profile["classes"] = {name.upper(): prices for name, prices in profile["classes"].items()}
    return changes


def _load(choice: str | None) -> _PriceFile:
    table = read_toml(Path(__file__).with_name("prices.toml"))
    built_in = list(table["profiles"])
    if choice and choice.lower() in built_in:
        table["use"] = choice.lower()
    elif choice and os.path.isfile(path := os.path.expanduser(choice)):
        table = _overlay(table, _changes(Path(path)))
    elif choice:
        raise ConfigError(f"TIERCACHE_PRICES cannot be {choice!r}: name a price file, or one of {', '.join(built_in)}")

    def wrong(field: str, problem: str) -> ConfigError:
        return ConfigError(f"{field} in the price file {choice}: {problem}")

    try:
        file = _PriceFile.model_validate(table)
    except ValidationError as error:
        # A misspelt field also leaves the right one missing, and the misspelling is what to mend.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        field = ".".join(str(part) for part in first["loc"] if part != "[key]")
        raise wrong(field, _PLAIN_WORDS.get(first["type"], first["msg"])) from None
    if file.use not in (None, *file.profiles):
        raise wrong("use", f"there is no profile {file.use!r}, only {', '.join(file.profiles)}")
    for name, profile in file.profiles.items():
        if "STANDARD" not in profile.classes:
            raise wrong(f"profiles.{name}.classes", "STANDARD is missing")
        if name not in built_in and file.use is None:
            raise wrong(f"profiles.{name}", f'nothing uses it: put use = "{name}" at the top of the file')
    return file


class Prices:
    """The prices in effect. `choice` may name one profile for every store, or a file that overrides built-in prices."""

    def __init__(self, choice: str | None, network: str) -> None:
        self._file = _load(choice)
        self.network = network
        self.date = self._file.date
        self._rates: dict[tuple[str | None, str], Rate] = {}

    def is_guess(self, profile: str | None) -> bool:
        """Say whether a store with this profile is unknown, and is therefore priced as S3 Standard."""
        return profile is None and self._file.use is None

    def rate(self, profile: str | None, storage_class: str = "STANDARD") -> Rate:
        """Return the prices of a storage class, or those of STANDARD if the profile lacks that class."""
        if (profile, storage_class) not in self._rates:
            chosen = self._file.profiles[self._file.use or profile or "s3"]
            names = storage_class.upper(), storage_class.removeprefix(f"{MULTI_REGIONAL}_"), "STANDARD"
            prices = next(chosen.classes[name] for name in names if name in chosen.classes)
            transfers = {str(network): price for network, price in (chosen.transfer | prices.transfer).items()}
            self._rates[profile, storage_class] = Rate(
                prices.get / 1000,
                prices.list / 1000,
                (prices.retrieval + transfers.get(self.network, 0)) / GIB,
                chosen.billed_errors,
            )
        return self._rates[profile, storage_class]
