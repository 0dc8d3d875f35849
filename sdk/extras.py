"""Libraries that only some programs need."""

import importlib
from typing import Any

from inferd.ipc.errors import LoadFailed


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LoadFailed(f"{error}; run: pip install 'inferd[{extra}]'") from None
