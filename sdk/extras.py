"""Libraries that only some programs need."""

import importlib
from typing import Any

from inferd.ipc.errors import InferdError, LoadFailed


def require(module: str, extra: str, failure: type[InferdError] = LoadFailed) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise failure(f"{error}; {how_to_add(extra)}") from None


def how_to_add(extra: str) -> str:
    return f"run pip install 'inferd[{extra}]', or build the Debian package with {extra} in EXTRAS"
