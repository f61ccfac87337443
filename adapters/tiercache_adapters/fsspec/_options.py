"""From fsspec's storage options to a cache."""

import functools
from collections.abc import Mapping
from typing import Any

from tiercache import Cache, ConfigError
from tiercache._base.identity import Identity
from tiercache._base.settings import Settings, load_settings

# What libraries pass to every filesystem, and what has no bearing on a read through the daemon.
_IGNORED = {
    *("asynchronous", "loop", "use_listings_cache", "listings_expiry_time", "max_paths"),
    *("block_size", "cache_type", "default_block_size", "default_cache_type", "default_fill_cache"),
    *("trust_env", "requote_redirect_url", "encoding", "errors", "newline"),
}


def cache_for(options: Mapping[str, Any]) -> Cache:
    """Return a cache for fsspec's storage options, which are tiercache's settings or s3fs's names for them.

    Libraries make a filesystem for each file that they open, so those with equal settings share connections.
    """
    given = {**options, **(options.get("client_kwargs") or {})}
    overrides = {
        "no_sign_request" if name == "anon" else name: value
        for name, value in given.items()
        if name not in _IGNORED and name != "client_kwargs"
    }
    if unknown := sorted(overrides.keys() - Settings.model_fields.keys() - {"config"}):
        raise ConfigError(
            f"the tiercache filesystem has no option {', '.join(unknown)}: it takes tiercache's settings, such as "
            "profile and endpoint_url, and finds credentials in the environment. If the option comes from the URL, "
            "write that like tiercache://SCHEME/HOST/KEY"
        )
    settings = load_settings(overrides)
    return _shared(settings, Identity.of_this_process(settings).key, tuple(sorted(overrides.items())))


@functools.lru_cache(maxsize=8)
def _shared(_settings: Settings, _identity: bytes, overrides: tuple[tuple[str, Any], ...]) -> Cache:
    return Cache(dict(overrides))
