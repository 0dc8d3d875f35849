"""Hearing which files a plugin's Python code opens while it loads, through Python's audit events.

An audit hook cannot be removed, and every later event pays a little for it. So it is added only
in a process that is about to run a user's code for the first time.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import Any

OnOpen = Callable[[str, bool], None]  # gets the absolute path, and whether it is for writing

_listeners: dict[int, OnOpen] = {}  # by the thread that loads


@cache
def enable() -> None:
    sys.addaudithook(_on_event)


@contextmanager
def listening(on_open: OnOpen) -> Iterator[None]:
    _listeners[get_ident()] = on_open
    try:
        yield
    finally:
        del _listeners[get_ident()]


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _listeners and event == "open" and not isinstance(arguments[0], int):
        file, _, flags = arguments
        own = _listeners.get(get_ident())  # any other thread may be one that a `load` has started
        for listener in [own] if own else [*_listeners.values()]:
            listener(str(Path(os.fsdecode(file)).absolute()), flags & os.O_ACCMODE != os.O_RDONLY)
