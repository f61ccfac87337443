"""What a guest, a client of another user than the daemon's, resolves for the daemon in its own process."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiercache._base.identity import CA_TEXT, CA_VARIABLES, Guest, Identity
from tiercache._base.stores import logins_in
from tiercache._origins.credentials import run_helper
from tiercache._origins.huggingface import saved_token
from tiercache._origins.web import netrc_login
from tiercache.errors import ConfigError


def _certificates(ca_bundle: str) -> str:
    """Return a bundle's certificates, and not the private key that may share their file."""
    path, begin, end = Path(ca_bundle), "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    try:
        files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
        text = "".join(file.read_text("ascii", "ignore") for file in files)
    except OSError as error:
        raise ConfigError(f"cannot load the CA bundle {path} ({error}): name a file of PEM certificates") from None
    if begin not in text:
        raise ConfigError(f"the CA bundle {path} has no certificates: name a file of PEM certificates")
    return "".join(dict.fromkeys(f"{begin}{part.partition(end)[0]}{end}\n" for part in text.split(begin)[1:]))


def introduce(identity: Identity) -> tuple[Identity, Guest]:
    """Return the part of `identity` that another user's daemon is told on connecting, and the guest's name."""
    environment = dict(identity.environment)
    has_login = logins_in(environment.get("HOME", "/nonexistent"))
    own = Identity(environment, identity.profile, identity.anonymous, identity.requester_pays)
    if ca_bundle := next(filter(None, map(environment.get, CA_VARIABLES)), None):
        with contextlib.suppress(ConfigError):  # a store without TLS needs none, and one with it names the variable
            environment[CA_TEXT] = _certificates(ca_bundle)
    return own.as_guest(), Guest(hashlib.sha256(identity.key).hexdigest(), own.is_blank and not has_login)


def answer(identity: Identity, topic: str, question: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve the credentials that the daemon asks for, as it would for its own user. This blocks."""
    try:
        match topic:
            case "aws":
                found = run_helper(identity, topic, {**question, "profile": identity.profile})
                if (location := found.get("location")) and location["ca_bundle"]:
                    location |= {"ca_text": _certificates(location["ca_bundle"]), "ca_bundle": None}
                return found
            case "token":
                return run_helper(identity, topic, question)
            case "hub":
                return {"token": saved_token(identity)}
            case "netrc":
                return {"login": netrc_login(identity.path("NETRC", ".netrc"), question["host"])}
    except ConfigError as error:
        return {"error": str(error)}
    return {"error": f"this client cannot resolve {topic!r}: give it the daemon's release of tiercache"}
