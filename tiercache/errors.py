"""Every error that tiercache raises. Messages name the thing, the cause and a remedy."""

__all__ = [
    "AccessError",
    "ConfigError",
    "DaemonError",
    "DatasetError",
    "NotFoundError",
    "ObjectChangedError",
    "SampleError",
    "SpendingCapError",
    "StateError",
    "StoreError",
    "TiercacheError",
]


class TiercacheError(Exception):
    """The root of all tiercache errors."""


class ConfigError(TiercacheError, ValueError):
    """A setting, URL or argument is not valid."""


class StoreError(TiercacheError, OSError):
    """The store could not serve a request."""


class NotFoundError(StoreError, FileNotFoundError):
    """A bucket, object or prefix does not exist."""


class AccessError(StoreError, PermissionError):
    """There are no credentials, or the store refused them."""


class ObjectChangedError(StoreError):
    """An object is no longer the version that was opened."""


class DatasetError(TiercacheError, ValueError):
    """Objects or a manifest are damaged, or are not in the format that was asked for."""


class SampleError(DatasetError):
    """One sample could not be decoded or transformed."""


class StateError(TiercacheError, ValueError):
    """A loader's saved state does not fit this loader."""


class SpendingCapError(TiercacheError):
    """A request would take a job or a day past the cap that the user set."""


class DaemonError(TiercacheError):
    """The daemon could not start, or refused a client."""
