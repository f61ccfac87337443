"""Settings: flags or arguments, then `TIERCACHE_*`, then a TOML file, then defaults."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import webencodings
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from tiercache._base import machine
from tiercache._base.units import KIB, parse_size
from tiercache.errors import ConfigError

MINIMUM_RAM_BYTES = 64 * KIB
DEFAULT_METADATA_TTL = 60


def _ram_size(size_bytes: int) -> int:
    if size_bytes < MINIMUM_RAM_BYTES:
        raise ConfigError("every read passes through RAM, so it needs at least 64KiB")
    return size_bytes


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


_Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
_Path = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(path.expanduser())))]
_Dollars = Annotated[
    float, BeforeValidator(lambda value: str(value).removeprefix("$")), Field(ge=0, allow_inf_nan=False)
]
_Seconds = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    """Every setting. docs/settings.md describes them; `None` means that the machine decides."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dir: _Path = Field(default_factory=machine.default_directory)
    ram_limit: Annotated[_Size, AfterValidator(_ram_size)] | None = None
    disk_limit: _Size | None = None
    fetch_processes: Annotated[int, Field(ge=0, le=64)] | None = None
    metadata_ttl: _Seconds = DEFAULT_METADATA_TTL
    retry_seconds: _Seconds = 300
    autostart: bool = True
    idle_seconds: _Seconds = 300
    network: Literal["same-region", "cross-region", "nat", "internet"] = "same-region"
    prices: str | None = None
    socket: _Path | None = None
    group: Annotated[str, BeforeValidator(str)] | None = None
    job: str | None = None
    listen: str | None = None
    peers: Annotated[str, BeforeValidator(_joined)] | None = None
    peer_listen: str | None = None
    peer_secret: Annotated[SecretStr, BeforeValidator(str)] | None = None
    peer_tls_cert: _Path | None = None
    peer_tls_key: _Path | None = None
    peer_tls_ca: _Path | None = None
    log_format: Literal["text", "json"] = "text"
    gpu_price: _Dollars | None = None
    job_cap: _Dollars | None = None
    day_cap: _Dollars | None = None
    endpoint_url: str | None = None
    profile: str | None = None
    no_sign_request: bool = False
    requester_pays: bool = False

    @property
    def socket_path(self) -> Path:
        return self.socket or self.dir / "daemon.sock"

    @property
    def has_peers(self) -> bool:
        return bool(self.peers or self.peer_listen)

    @property
    def explicit_metadata_ttl(self) -> float | None:
        """The TTL if the user has set one. Without one, opens and local files follow stricter rules."""
        return self.metadata_ttl if "metadata_ttl" in self.model_fields_set else None

    def to_environment(self) -> dict[str, str]:
        """Return the variables that give another process the settings that were chosen here, but no secret."""
        chosen = self.model_dump(include=self.model_fields_set | {"dir"}, exclude={"peer_secret"}, exclude_none=True)
        return {
            variable(name): f"{value}B" if name.endswith("_limit") else str(value) for name, value in chosen.items()
        }


def variable(name: str) -> str:
    return f"TIERCACHE_{name.upper()}"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def _config_path(chosen: object) -> Path | None:
    if chosen := chosen or os.environ.get("TIERCACHE_CONFIG"):
        return Path(str(chosen)).expanduser()
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(home, "tiercache", "config.toml")
    return path if os.path.exists(path) else None


def load_settings(overrides: Mapping[str, object] | None = None) -> Settings:
    """Merge the sources. An override of `None` is no override; `config` names the file."""
    given = {name: value for name, value in (overrides or {}).items() if value is not None}
    found: dict[str, tuple[object, str]] = {}
    if path := _config_path(given.pop("config", None)):
        found = {name: (value, f"{name} in {path}") for name, value in read_toml(path).items()}
    for name in Settings.model_fields:
        if text := os.environ.get(variable(name), "").strip():
            found[name] = (text, variable(name))
    for name, value in given.items():
        found[name] = (value, f"{name} (--{name.replace('_', '-')}, {variable(name)})")
    try:
        return Settings.model_validate({name: value for name, (value, _) in found.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        value, source = found[name]
        if problem["type"] == "extra_forbidden":
            known = difflib.get_close_matches(name.lower(), Settings.model_fields) or Settings.model_fields
            raise ConfigError(f"{source} is not a setting: use {', '.join(known)}") from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{source} cannot be {value!r}: {reason}") from None
