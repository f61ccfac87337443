"""Optional dependencies."""

import importlib
from typing import Any

from tiercache.errors import ConfigError


class MissingExtraError(ConfigError, ModuleNotFoundError):
    """Also what `import` raises, for programs that try an adapter and do without."""


def require(module: str, extra: str) -> Any:
    """The module, or an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"this needs {error.name or module}: pip install 'tiercache[{extra}]'") from None
