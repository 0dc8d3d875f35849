"""Libraries that only some programs need."""

import importlib
from typing import Any

from inferd.ipc.errors import InferdError, LoadFailed


def require(module: str, extra: str, failure: type[InferdError] = LoadFailed) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise failure(f"{error}; run: pip install 'inferd[{extra}]'") from None
