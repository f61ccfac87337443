"""Chained URLs where a store's own fsspec package is not installed.

fsspec looks up the class of every link in a chain, only to strip its scheme. This module's attributes, one for
each scheme, are the store's own class where that can be imported, and otherwise a stand-in that only strips.
"""

import importlib
from typing import Any

import fsspec

_S3, _GCS, _AZURE = "s3fs.S3FileSystem", "gcsfs.GCSFileSystem", "adlfs.AzureBlobFileSystem"
_CLASSES = {"s3": _S3, "s3a": _S3, "gs": _GCS, "gcs": _GCS, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}


def register() -> None:
    """A scheme that has been given to some other class is left alone."""
    from fsspec.registry import known_implementations

    for scheme, name in _CLASSES.items():
        if known_implementations.get(scheme, {"class": name})["class"] == name:
            fsspec.register_implementation(scheme, f"{__name__}.{scheme}", clobber=True)


def __getattr__(scheme: str) -> Any:
    if scheme not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {scheme!r}")
    package, _, name = _CLASSES[scheme].partition(".")
    try:
        return getattr(importlib.import_module(package), name)
    except ImportError as error:
        cause = error

    class StandIn(fsspec.AbstractFileSystem):  # type: ignore[misc]
        protocol = scheme

        def __init__(self, *_: object, **__: object) -> None:
            raise ImportError(f"Install {package} to access {scheme}://, or read tiercache::{scheme}://") from cause

    return StandIn
