"""Checks of the arguments of public calls. Each error names the argument."""

import operator
from typing import Any

from inferd.ipc.errors import InvalidInput


def expect(name: str, value: object, kinds: Any, described: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {described}, not {type(value).__name__}")


def integer(name: str, value: Any, not_one: type[Exception] = TypeError) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise not_one(f"{name} must be an integer, not {type(value).__name__}") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidInput(f"{name} is {number}, which is outside 64 bits")
    return number


def count(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 0:
        raise InvalidInput(f"{name} cannot be {number}, which is negative")
    return number


def seconds(timeout: float) -> float:
    try:
        if timeout >= 0:
            return float(timeout)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInput(f"a timeout is a number of seconds from 0 up, not {timeout!r}")
