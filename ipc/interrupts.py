"""Everything that lets a client survive signals.

Python runs a signal's handler in the main thread: when a function starts, a loop jumps back or a
call returns. The handler may raise, or call the client again. So code in a caller's thread keeps
three rules, and this module has the tools for them.

1. It takes only steps that the I/O thread, which gets no signals, can finish or repeat. What must
   not be split is a `single_step`.
2. Its finalizers are C functions, since Python code in one would swallow the handler's exception.
   They leave their work in a `Mailbox`, and ring a `Bell`.
3. It is marked `interruptible` if it waits, or holds what the I/O thread may need. A handler that
   finds itself `interrupted` must not wait for either.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from itertools import repeat, starmap
from operator import methodcaller
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def single_step(results: list[T], function: Callable[..., T], *arguments: Any) -> Callable[[], Any]:
    """Return a callable that appends a C function's result, with no Python code in between."""
    return map(results.append, starmap(function, repeat(arguments))).__next__


class Mailbox(defaultdict[T, None]):
    """Finalizers `put` items here, each of which calls `notify`. The items are the keys."""

    put = dict.__getitem__  # which adds a key that is missing

    def __init__(self, notify: Callable[[], None]) -> None:
        super().__init__(notify)


class Bell:
    """`ring` calls `wake`. While the bell is muted it only sets `rung`, and runs no Python code."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.rung = False
        self.ring: Callable[[], None] = partial(methodcaller("_answer"), self)
        self._wake = self._answer = wake

    def mute(self, muted: bool) -> None:
        self._answer = partial(setattr, self, "rung", True) if muted else self._wake


class _ThisThread(threading.local):
    inside: tuple[object, ...] = ()  # the objects whose marked methods are under way


_this_thread = _ThisThread()


def interruptible(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Mark a method, so that `interrupted` is true for whatever runs in the midst of it."""

    @wraps(method)
    def marked(self: S, /, *arguments: P.args, **named: P.kwargs) -> T:
        outer = _this_thread.inside
        try:
            _this_thread.inside = (self, *outer)
            result = method(self, *arguments, **named)
        finally:
            _this_thread.inside = outer  # an assignment, which no signal can come before
        return result

    return marked


def interrupted(owner: object = None) -> bool:
    """Say whether a handler or a finalizer has interrupted a marked method, or one of `owner`.

    With `owner`, ask from inside one of its marked methods, which itself does not count.
    """
    return bool(_this_thread.inside) if owner is None else _this_thread.inside.count(owner) > 1
