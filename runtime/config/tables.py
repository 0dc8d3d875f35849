"""Checking a table of settings against its declared type."""

import difflib
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from inferd.ipc.errors import ConfigError
from inferd.runtime.config.settings import Size

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kMGT])(i?))?B?", re.IGNORECASE)

# This takes longer than the check that needs it, and every engine has the same type.
_type_info: Callable[[type], inspect.Type] = lru_cache(8)(inspect.type_info)


def check_table(table: Any, kind: type[T], where: str, folder: Path) -> T:
    """`where` is the table's dotted name. A relative `Path` starts at `folder`."""

    def convert(wanted: type, value: Any) -> Any:
        if wanted is Path and isinstance(value, str):
            return folder / value
        return convert_size(wanted, value)

    if table:
        _check_keys(table, _type_info(kind), where)
    try:
        return msgspec.convert(table, kind, dec_hook=convert)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        if path.endswith("[...]`") and problem.endswith("got `object`"):
            problem += "; put a key that has a dot in quotes"
        raise ConfigError(f"{(where + path.rstrip('`')).lstrip('.')}: {problem}") from None


def convert_size(wanted: type, value: Any) -> Size:
    if wanted is not Size:
        raise TypeError(f"Expected `{wanted.__name__}`, got `{type(value).__name__}`")
    match = _SIZE.fullmatch(str(value).strip())
    if match is None or not float(match[1]):
        raise ValueError(f'Expected a size such as 4096 or "64 MiB", got {value!r}')
    power = " kmgt".index((match[2] or " ").lower())
    return Size(float(match[1]) * (1024 if match[3] else 1000) ** power)


def check_name(name: str, what: str) -> None:
    if not (0 < len(name) <= 256 and name.isprintable()):
        raise ConfigError(f"{what} {name!r} must have 1 to 256 printable characters")


def suggest(name: str, valid: Iterable[str]) -> str:
    """Give the end of an error message about a name that is not among the valid ones."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"the choices are {', '.join(names)}" if names else "there are none"


def _check_keys(value: Any, kind: inspect.Type, where: str) -> None:
    match kind, value:
        case inspect.Metadata(type=inner), _:
            _check_keys(value, inner, where)
        case inspect.UnionType(types=choices), _:
            for choice in choices:
                _check_keys(value, choice, where)
        case inspect.StructType(fields=fields) | inspect.DataclassType(fields=fields), dict():
            types = {field.encode_name: field.type for field in fields}
            for key, item in value.items():
                path = f"{where}.{key}".lstrip(".")
                if key not in types:
                    raise ConfigError(f"unknown key {path}; {suggest(key, types)}")
                _check_keys(item, types[key], path)
        case inspect.DictType(value_type=inner), dict():
            for key, item in value.items():
                _check_keys(item, inner, f"{where}.{key}")
        case inspect.CollectionType(item_type=inner), list():
            for item in value:
                _check_keys(item, inner, where)
        case inspect.LiteralType(values=choices), str() if value not in choices:
            raise ConfigError(
                f"{where}: {value!r} is not valid; {suggest(value, map(str, choices))}"
            )
