"""A client's credentials and endpoints. They may hold secrets, so they cross the socket and are never saved."""

import os
import re
from urllib.parse import urlsplit

import msgspec

from tiercache._base.outer_environment import outer_environment
from tiercache._base.settings import Settings
from tiercache._base.stores import STORES
from tiercache.errors import ConfigError

_STORE_PREFIXES = tuple(prefix for store in STORES for prefix in store.prefixes)
_CHOOSING = re.compile("|".join(store.choosing for store in STORES if store.choosing))
_APART = tuple(prefix for store in STORES if store.stands_apart for prefix in store.prefixes)
_NETWORK = {"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NETRC"}
_FILES = (
    *("_FILE", "_CA_BUNDLE", "_APPLICATION_CREDENTIALS", "_CERTIFICATE_PATH"),
    *("_CONFIG_DIR", "SDK_CONFIG", "BOTO_CONFIG", "NETRC", "HF_HOME", "HF_TOKEN_PATH"),
)
_OF_GUESTS = {"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", *(name for store in STORES for name in store.of_guests)}

CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
CA_TEXT = "CA_CERTIFICATES"
"""The entry of a guest's environment that has its CA bundle's contents, in place of a path."""


class Guest(msgspec.Struct, frozen=True):
    """How a client presents itself to another user's daemon."""

    name: str
    """Equal for those of a user's processes that resolve the same credentials."""
    borrows: bool
    """Whether it has no credentials or endpoint of its own, and so reads with the daemon's."""


def is_store_variable(name: str) -> bool:
    return name.startswith(_STORE_PREFIXES) or name.upper() in _NETWORK


class Identity(msgspec.Struct, frozen=True):
    """The variables that the stores' own SDKs read, and the settings that go with them."""

    environment: dict[str, str]
    profile: str | None = None
    anonymous: bool = False
    requester_pays: bool = False

    @classmethod
    def of_this_process(cls, settings: Settings) -> "Identity":
        environment = {
            name: os.path.abspath(os.path.expanduser(value)) if value and name.endswith(_FILES) else value
            for name, value in sorted(outer_environment().items())
            if is_store_variable(name)
        }
        if settings.endpoint_url:
            if urlsplit(settings.endpoint_url).scheme not in ("http", "https"):
                raise ConfigError(f"the endpoint {settings.endpoint_url!r} must start with https:// or http://")
            environment["AWS_ENDPOINT_URL_S3"] = settings.endpoint_url
        environment |= {"HOME": os.path.expanduser("~"), "PATH": os.environ.get("PATH", os.defpath)}
        return cls(environment, settings.profile, settings.no_sign_request, settings.requester_pays)

    def __repr__(self) -> str:
        return "Identity(...)"

    @property
    def choices(self) -> list[str]:
        """The names of its variables that choose credentials or an endpoint."""
        return [name for name, value in self.environment.items() if value and _CHOOSING.fullmatch(name)]

    @property
    def is_blank(self) -> bool:
        """Whether it chooses neither credentials nor an endpoint. A region, for one, chooses neither."""
        choices = [name for name in self.choices if not name.startswith(_APART)]
        return not (choices or self.profile or self.anonymous or self.requester_pays)

    def yields_to(self, daemons: "Identity") -> bool:
        """Say whether a client with this identity reads with its daemon's.

        A daemon on an instance role chooses nothing either, but may have settings such as a region or a CA bundle.
        """
        return self.is_blank and (not daemons.is_blank or (daemons._has_settings and not self._has_settings))

    @property
    def _has_settings(self) -> bool:
        return any(name.startswith(_STORE_PREFIXES) and not name.startswith(_APART) for name in self.environment)

    def beside(self, daemons: "Identity") -> "Identity":
        """Return what a client with this identity reads with, through its own user's daemon.

        For stores that stand apart it keeps its own variables, and adds the daemon's only if those choose nothing.
        """
        chosen = daemons if self.yields_to(daemons) else self
        owners = [self] if any(name.startswith(_APART) for name in self.choices) else [daemons, self]
        apart = {
            name: value
            for one in owners
            for name, value in one.environment.items()
            if value and name.startswith(_APART)
        }
        others = {name: value for name, value in chosen.environment.items() if not name.startswith(_APART)}
        return msgspec.structs.replace(chosen, environment=others | apart)

    @property
    def key(self) -> bytes:
        """A value that is equal for clients that may share a session with a store."""
        environment = {name: value for name, value in self.environment.items() if name != "PATH"}
        return msgspec.msgpack.encode(msgspec.structs.replace(self, environment=environment))

    def as_guest(self) -> "Identity":
        """Return the part of this identity that a daemon may accept from another user."""
        kept = {name: value for name, value in self.environment.items() if name.upper() in {*_OF_GUESTS, CA_TEXT}}
        return Identity(kept, None, self.anonymous, self.requester_pays)

    def path(self, variable: str, in_home: str) -> str:
        """Return the path that a variable names, or else the default path in the home directory."""
        return self.environment.get(variable) or f"{self.environment.get('HOME', '/nonexistent')}/{in_home}"

    def process_environment(self) -> dict[str, str]:
        """Return the environment for a helper process that acts with this identity."""
        own = {name: value for name, value in os.environ.items() if not is_store_variable(name)}
        return own | self.environment
