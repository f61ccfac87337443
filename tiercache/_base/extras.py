"""Optional dependencies."""

import importlib
import importlib.util
import os
import sys
from typing import Any

from tiercache.errors import ConfigError


class MissingExtraError(ConfigError, ModuleNotFoundError):
    """An optional dependency is missing. It is a `ModuleNotFoundError` too, so `except ImportError` catches it."""

    def __init__(self, message: str, needs: str = "") -> None:
        super().__init__(message)
        self.needs = needs
        """What is missing, as `is_installed` takes it."""


def is_installed(needs: str) -> bool:
    """Say whether this Python has a module, or for a scheme such as `hdfs://`, an fsspec filesystem."""
    try:
        if needs.endswith("://"):
            return bool(importlib.import_module("fsspec").get_filesystem_class(needs.removesuffix("://")))
        return os.path.exists(sys.executable) and importlib.util.find_spec(needs) is not None
    except (ImportError, ValueError):
        return False


def require(module: str, extra: str) -> Any:
    """Import a module, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"this needs {error.name or module}: pip install 'tiercache[{extra}]'") from None
