"""The dump configuration, which is the JSON of Ascend's ACL."""

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferd.ipc.errors import ConfigError
from inferd.ipc.messages import MAX_MESSAGE, Dump, pack, sendable

Source = str | os.PathLike[str] | Mapping[str, Any]

MAX_FILE = 2**20
MAX_PATH = 512  # characters
MAX_STEP_PARTS = 100

MODES = {"output": (False, True), "input": (True, False), "all": (True, True)}

_KEYS = ("dump_path", "dump_list", "dump_mode", "dump_data", "dump_step")
_SWITCHES = ("dump_op_switch", "dump_debug")  # as "off", they ask for nothing
_STEPS = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


@dataclass(frozen=True)
class DumpConfig:
    path: Path
    models: Mapping[str | None, Dump]  # by engine. None stands for all others.


def selection(
    mode: object = "output",
    layers: Collection[str] | None = None,
    statistics: bool = False,
    steps: list[tuple[int, int]] | None = None,
) -> Dump:
    inputs, outputs = MODES[_choice("dump_mode", mode, MODES)]
    names = None if layers is None else sorted(set(_names(layers)))
    order = Dump(2**63 - 1, inputs, outputs, statistics, names, steps)
    if (size := len(pack(order))) > MAX_MESSAGE:
        raise ConfigError(f"the names of the layers take {size} bytes; the limit is {MAX_MESSAGE}")
    return order


def load(source: Source) -> DumpConfig:
    """Read it from a file, or from the same as a dict."""
    if isinstance(source, Mapping):
        return _check(source)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a dump configuration is a path or a dict, not {type(source).__name__}")
    try:
        with Path(source).open("rb") as file:
            text = file.read(MAX_FILE + 1)
        if len(text) > MAX_FILE:
            raise ConfigError(f"it is larger than the limit of {MAX_FILE} bytes")
        return _check(json.loads(text, object_pairs_hook=_unique))
    except OSError as error:
        raise ConfigError(f"cannot read {os.fspath(source)}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{os.fspath(source)} is not JSON: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(source)}: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ConfigError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _check(document: object) -> DumpConfig:
    table = _table("the configuration", document, ["dump"]).get("dump")
    if isinstance(table, Mapping):
        table = {k: v for k, v in table.items() if k not in _SWITCHES or v != "off"}
    table = _table('"dump"', table, _KEYS)
    mode = table.get("dump_mode", "output")
    statistics = _choice("dump_data", table.get("dump_data", "tensor"), ("tensor", "stats"))
    steps = _steps(table["dump_step"]) if "dump_step" in table else None
    models = {
        engine: selection(mode, layers, statistics == "stats", steps)
        for engine, layers in _models(table.get("dump_list", [{}])).items()
    }
    return DumpConfig(_folder(table.get("dump_path")), models)


def _table(what: str, value: object, keys: Collection[str]) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be an object, with keys out of: {', '.join(keys)}")
    if others := [repr(key) for key in value if key not in keys]:
        raise ConfigError(
            f"not supported in {what}: {', '.join(others[:20])}. The keys are: {', '.join(keys)}"
        )
    return value


def _choice(key: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{key} is {value!r}; the choices are {', '.join(choices)}")
    return value


def _names(layers: object) -> list[str]:
    if isinstance(layers, list | tuple | set) and layers:
        names = [name for name in layers if isinstance(name, str) and name]
        if len(names) == len(layers):
            return list(map(sendable, names))
    raise ConfigError("`layer` must be a list of one or more names. Leave it out for all layers")


def _models(entries: object) -> dict[str | None, list[str] | None]:
    """Entries that fit the same model add up."""
    if not isinstance(entries, list | tuple) or not entries:
        raise ConfigError("dump_list must be a list of objects. Leave it out for all models")
    named: dict[str | None, list[str]] = {}
    whole: set[str | None] = set()
    for each in entries:
        entry = _table("an entry of dump_list", each, ("model_name", "layer"))
        model = entry.get("model_name")
        if "model_name" in entry and not (isinstance(model, str) and model):
            raise ConfigError("model_name must be an engine's name. Leave it out for all models")
        named.setdefault(model, []).extend(_names(entry["layer"]) if "layer" in entry else ())
        whole.update(() if "layer" in entry else [model])
    return {
        model: None if whole & {model, None} else layers + named.get(None, [])
        for model, layers in named.items()
    }


def _steps(text: object) -> list[tuple[int, int]]:
    parts = text.split("|") if isinstance(text, str) else [""]
    if len(parts) > MAX_STEP_PARTS:
        raise ConfigError(f"dump_step has {len(parts)} parts; the limit is {MAX_STEP_PARTS}")
    steps = []
    for part in parts:
        found = _STEPS.fullmatch(part)
        if found is None or int(found[1]) > int(found[2] or found[1]):
            raise ConfigError(f'dump_step is {text!r}, and must be a string like "0|5|10-20"')
        steps.append((int(found[1]), int(found[2] or found[1])))
    return steps


def absolute(folder: str | os.PathLike[str]) -> Path:
    """With the limit, the name of any file below it has less than 4,096 bytes."""
    path = Path(folder).absolute()
    if len(str(path)) > MAX_PATH:
        raise ConfigError(f"dump_path has {len(str(path))} characters; the limit is {MAX_PATH}")
    return path


def _folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ConfigError("dump_path must name a folder")
    path = absolute(given)
    if not (os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)):  # noqa: PTH112
        raise ConfigError(f"dump_path {str(path)!r} is not a folder that this user can write to")
    return path
