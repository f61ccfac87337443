"""Chained URLs, such as `tiercache::s3://`, where the store's own fsspec package is not installed.

fsspec looks up the class of every link in a chain, last link first, only to strip its scheme. So the package's
entry points send each store's scheme to this module's attribute of that name. That is the very class that fsspec
would have found without us, or a stand-in where that cannot be imported.

Plain `s3://` URLs come this way too, so nothing of tiercache is imported here.
"""

import pkgutil
from importlib.metadata import entry_points
from typing import Any

_S3, _GCS, _AZURE = "s3fs.S3FileSystem", "gcsfs.GCSFileSystem", "adlfs.AzureBlobFileSystem"
_CLASSES = {"s3": _S3, "s3a": _S3, "gs": _GCS, "gcs": _GCS, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}


def _own_class(scheme: str) -> Any:
    """Return a scheme's class from another package's entry point, which ours may hide, or else fsspec's default."""
    others = (point for point in entry_points(group="fsspec.specs", name=scheme) if point.module != __name__)
    name = next((point.value for point in others), _CLASSES[scheme])
    try:
        return pkgutil.resolve_name(name if ":" in name else ":".join(name.rsplit(".", 1)))
    except ImportError as error:
        package = name.replace(":", ".").partition(".")[0]
        raise ImportError(f"Install {package} to access {scheme}://, or read tiercache::{scheme}://") from error


def _stand_in(scheme: str) -> Any:
    import fsspec

    class StandIn(fsspec.AbstractFileSystem):  # type: ignore[misc]
        protocol = scheme
        cachable = False

        def __new__(cls, *arguments: Any, **options: Any) -> Any:
            """fsspec remembers this class, but the package may have been installed since, as in a notebook."""
            own = _own_class(scheme)
            fsspec.register_implementation(scheme, own, clobber=True)
            return own(*arguments, **options)

    return StandIn


def __getattr__(scheme: str) -> Any:
    if scheme not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {scheme!r}")
    try:
        return _own_class(scheme)
    except ImportError:
        return _stand_in(scheme)
