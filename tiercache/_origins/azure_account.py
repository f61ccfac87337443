"""Which Azure storage account a URL means, and its secrets, from the variables that Azure's tools and adlfs read."""

import base64
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from tiercache.errors import ConfigError

# Tokens go only to Azure's own clouds, whatever host a URL names.
_HOST = re.compile(r"([a-z0-9]+)(?:\.(?:dfs|blob)\.(core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)))?")
_SIGNED_HEADERS = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type", "Date"),
    *("If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)
_DEVELOPMENT = {  # the emulator's account, which Microsoft publishes
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
    "blobendpoint": "http://127.0.0.1:10000/devstoreaccount1",
}


@dataclass(frozen=True)
class AzureAccount:
    name: str
    endpoint: str
    key: bytes = field(repr=False)
    sas: Mapping[str, str] = field(repr=False)

    def authorization(self, method: str, path: str, query: Mapping[str, str], headers: Mapping[str, str]) -> str:
        """Return the Shared Key signature of a request. `path` is quoted and `query` is not."""
        signed = {name: value for name, value in headers.items() if (name, value) != ("Content-Length", "0")}
        lines = [
            method,
            *(signed.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{signed[name]}" for name in sorted(signed) if name.startswith("x-ms-")),
            f"/{self.name}{path}",
            *(f"{name}:{query[name]}" for name in sorted(query)),
        ]
        digest = hmac.digest(self.key, "\n".join(lines).encode(errors="surrogateescape"), "sha256")
        return f"SharedKey {self.name}:{base64.b64encode(digest).decode()}"


def _settings(environment: Mapping[str, str]) -> dict[str, str]:
    def variable(*names: str) -> str:
        return next(filter(None, (environment.get(f"AZURE_STORAGE_{name}", "").strip() for name in names)), "")

    if not (text := variable("CONNECTION_STRING")):
        return {
            "accountname": variable("ACCOUNT_NAME", "ACCOUNT"),
            "accountkey": variable("ACCOUNT_KEY", "KEY"),
            "sharedaccesssignature": variable("SAS_TOKEN"),
        }
    parts = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in parts):
        raise ConfigError("AZURE_STORAGE_CONNECTION_STRING is not like Name=value;Name=value: copy it again")
    settings = {name.strip().lower(): value.strip() for name, _, value in parts}
    if settings.get("usedevelopmentstorage", "").lower() == "true":
        return _DEVELOPMENT
    if named := re.match(r"https?://([a-z0-9]+)\.blob\.", settings.get("blobendpoint", "")):
        settings.setdefault("accountname", named[1])
    return settings


def find_account(root: str, environment: Mapping[str, str]) -> AzureAccount:
    """Return the account of a root such as `az://container` or `abfss://container@account.dfs.core.windows.net`."""
    settings, suffix = _settings(environment), None
    name = settings.get("accountname", "")
    if host := root.partition("@")[2]:
        if not (match := _HOST.fullmatch(host)):
            raise ConfigError(f"{root} is not on Azure: write it like abfss://container@account.dfs.core.windows.net/")
        if name != match[1] and (name or "blobendpoint" in settings):
            settings = {}  # they are another account's
        name, suffix = match[1], match[2]
    if not name and ("blobendpoint" not in settings or settings.get("accountkey")):
        raise ConfigError(
            f"no Azure storage account for {root}: set AZURE_STORAGE_ACCOUNT_NAME, "
            "or AZURE_STORAGE_CONNECTION_STRING with an AccountName"
        )
    scheme = settings.get("defaultendpointsprotocol", "https")
    suffix = suffix or settings.get("endpointsuffix", "core.windows.net")
    endpoint = settings.get("blobendpoint", f"{scheme}://{name}.blob.{suffix}").rstrip("/")
    try:
        key = base64.b64decode(settings.get("accountkey", ""), validate=True)
    except ValueError:
        raise ConfigError(f"the key of the Azure account {name} is not base64: copy it again") from None
    sas = settings.get("sharedaccesssignature", "").removeprefix("?").replace("+", "%2B")
    return AzureAccount(name, endpoint, key, dict(parse_qsl(sas)))
