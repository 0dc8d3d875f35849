"""From a TOML file and model paths to a checked configuration."""

import grp
import os
import pwd
import sys
import tomllib
from pathlib import Path
from typing import Any

from msgspec import Struct, defstruct

from inferd.ipc.errors import ConfigError
from inferd.ipc.messages import pack
from inferd.runtime.config import resources, sharing
from inferd.runtime.config.declarations import installed, plugin_of
from inferd.runtime.config.repository import model_files, models_of_folder
from inferd.runtime.config.room import hard_rooms
from inferd.runtime.config.settings import Config, EngineConfig, Size
from inferd.runtime.config.tables import check_name, check_table, suggest

MAX_FILE = 2**20


class ConfigSource(Struct):
    """Where a configuration comes from. `folder` is where its relative paths start."""

    folder: str
    file: str | None = None
    table: dict[str, Any] = {}
    models: list[str] = []
    process: str | None = None  # that `models` share

    @classmethod
    def of(
        cls, file: str | None, table: dict[str, Any], models: list[str], process: str | None = None
    ) -> "ConfigSource":
        path = Path(file).absolute() if file else None
        folder = path.parent if path else Path.cwd()
        found = [str(Path(model).absolute()) for model in models]
        return cls(str(folder), str(path) if path else None, table, found, process)


def load(source: ConfigSource) -> Config:
    """Give a configuration with absolute paths, numeric users and every default filled in."""
    installed(afresh=True)
    try:
        config = _assemble(source)
        pack(config)  # as it will be, to reach the other processes
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    except OverflowError:
        raise ConfigError(f"{source.file or 'configuration'}: a number exceeds 64 bits") from None
    except UnicodeEncodeError as error:
        raise ConfigError(f"{error.object!r} is not UTF-8") from None
    return config


def is_empty(config: Config) -> bool:
    """Say whether it has no engines but those that every service has."""
    return config.engines.keys() <= installed().declared.engines.keys()


def path_in(folder: Path, path: str, setting: str) -> str:
    """Resolve a setting's path. Python raises ValueError, and no OSError, for one with a NUL."""
    if "\0" in path:
        raise ConfigError(f"{setting}: {path!r} has a NUL character, which no path can have")
    return str(folder / path)


def _assemble(source: ConfigSource) -> Config:
    try:
        config = _check(_read(source.file) if source.file else source.table, Path(source.folder))
    except ConfigError as error:
        raise ConfigError(f"{source.file or 'configuration'}: {error}") from None
    named = [(engine.model, *engine.models.values()) for engine in config.engines.values()]
    taken = {os.path.realpath(path) for paths in named for path in paths if path}
    for folder in config.model_path:
        for name, model in models_of_folder(Path(folder)):
            if os.path.realpath(model) not in taken:
                _add_engine(config, name, model, source)
    for name, model in model_files(source.models):
        _add_engine(config, name, model, source).process = source.process
    resources.settle(config.engines)
    sharing.check(config.engines)
    return config


def _add_engine(config: Config, name: str, model: Path, source: ConfigSource) -> EngineConfig:
    if name in config.engines:
        other = config.engines[name].model or source.file
        raise ConfigError(f"{model} and {other} would both be the engine {name!r}")
    check_name(name, "the engine name")
    config.engines[name] = EngineConfig(
        plugin=plugin_of(model), model=str(model), heuristics=config.heuristics
    )
    return config.engines[name]


def _read(file: str) -> dict[str, Any]:
    try:
        with Path(file).open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE + 1)
        if len(text) > MAX_FILE:
            raise ConfigError(f"it is longer than the limit of {MAX_FILE} characters")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(str(error.strerror)) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"it is not UTF-8 text (see byte {error.start})") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"it is not valid TOML: {error}") from None


def _check(table: dict[str, Any], folder: Path) -> Config:
    engines = table.get("engines", {})
    if isinstance(engines, dict):  # one at a time, so that an error can name the engine
        engines = dict(engines)
        for name, defaults in installed().declared.engines.items():
            given = engines.get(name, {})
            engines[name] = {**defaults, **given} if isinstance(given, dict) else given
        checked = {name: _check_engine(name, each, folder) for name, each in engines.items()}
        table = {**table, "engines": checked}
    config = check_table(_gather_heuristics(table), Config, "", folder)
    config.model_path = _folders("model_path", config.model_path, folder)
    config.plugin_path = _folders("plugin_path", config.plugin_path, folder)
    config.cache_dir = config.cache_dir and path_in(folder, config.cache_dir, "cache_dir")
    config.state_dir = config.state_dir and path_in(folder, config.state_dir, "state_dir")
    if isinstance(config.group, str):
        try:
            config.group = grp.getgrnam(config.group).gr_gid
        except (KeyError, ValueError):
            raise ConfigError(f"group: there is no group {config.group!r}") from None
    # Rounded, as the total differs a little at each boot, and the store would see a change.
    budget = min(config.memory or sys.maxsize, *(each.total for each in hard_rooms()))
    config.shared_memory = config.shared_memory or Size(max(budget // 2**23, 1) * 2**22)
    config.client_memory = config.client_memory or Size(min(config.shared_memory // 2, 2**30))
    for engine in config.engines.values():
        engine.heuristics = {**config.heuristics, **engine.heuristics}
    eager = [engine for engine in config.engines.values() if engine.preload]
    preloaded = sum(engine.workers for engine in eager if not engine.process)
    preloaded += len({engine.process for engine in eager if engine.process})
    if preloaded > config.max_workers:
        raise ConfigError(f"{preloaded} workers preload, and max_workers is {config.max_workers}")
    return config


def _folders(setting: str, paths: tuple[str, ...], start: Path) -> tuple[str, ...]:
    for path in paths:
        if not (start / path).is_dir():
            raise ConfigError(f"{setting}: {start / path} is not a folder")
    return tuple(str(start / path) for path in paths)


def _check_engine(name: str, table: Any, folder: Path) -> EngineConfig:
    check_name(name, "the engine name")
    where = f"engines.{name}"
    table, given = _split(_gather_heuristics(table), where)
    engine = check_table(table, EngineConfig, where, folder)
    engine.declared = _check_declared(given, engine, where, folder)
    if engine.model is not None:
        engine.model = path_in(folder, engine.model, f"{where}.model")
    elif engine.plugin == "model":
        raise ConfigError(f"{where}: it needs a model or a plugin")
    elif engine.sha256:
        raise ConfigError(f"{where}.sha256: it pins `model`, which is not set")
    engine.models = {
        key: path_in(folder, path, f"{where}.models.{key}") for key, path in engine.models.items()
    }
    if engine.exclusive and engine.workers > 1:
        raise ConfigError(f"{where}.workers: an exclusive engine has one worker")
    if missing := set(engine.cpus) - set(range(os.cpu_count() or 1)):
        raise ConfigError(f"{where}.cpus: this machine has no CPU {min(missing)}")
    try:
        engine.allow = tuple(
            pwd.getpwnam(user).pw_uid if isinstance(user, str) else user for user in engine.allow
        )
    except (KeyError, ValueError) as error:
        raise ConfigError(f"{where}.allow: no such user: {error.args[0]}") from None
    return engine


def _split(table: Any, where: str) -> tuple[Any, dict[str, Any]]:
    """Split an engine's table into the settings of the core, and those that plugins declare."""
    if not isinstance(table, dict):
        return table, {}
    declared = installed().declared.settings
    known = {*EngineConfig.__struct_fields__, *declared} - {"declared"}
    if unknown := [key for key in table if key not in known]:
        raise ConfigError(f"unknown key {where}.{unknown[0]}; {suggest(unknown[0], known)}")
    core = {key: value for key, value in table.items() if key not in declared}
    return core, {key: value for key, value in table.items() if key in declared}


def _check_declared(
    given: dict[str, Any], engine: EngineConfig, where: str, folder: Path
) -> dict[str, Any]:
    manifest, values = installed().declared, {}
    suffix = Path(engine.model or "").suffix.lower() if engine.plugin == "model" else ""
    for key, value in given.items():
        setting = manifest.settings[key]
        kind = defstruct("Setting", [("value", setting.annotation)], rename={"value": key})
        value = check_table({key: value}, kind, where, folder).value  # type: ignore[attr-defined]
        if value and (reason := manifest.refusals.get(suffix, {}).get(key)):
            raise ConfigError(f"{where}.{key}: {reason}")
        is_file = setting.names_a_file(value)
        values[key] = path_in(folder, value, f"{where}.{key}") if is_file else value
    for key, value in values.items():
        listing = manifest.settings[key].keys
        if listing and (unused := set(value) - set(values.get(listing, ()))):
            raise ConfigError(f"{where}.{key}: {min(unused)!r} is not among its `{listing}`")
    return values


def _gather_heuristics(table: Any) -> Any:
    """A `heuristic::` key may stand beside other settings, as well as in `heuristics`."""
    if not isinstance(table, dict) or not isinstance(table.get("heuristics", {}), dict):
        return table
    loose = {key: value for key, value in table.items() if key.startswith("heuristic::")}
    rest = {key: value for key, value in table.items() if key not in loose}
    return {**rest, "heuristics": {**table.get("heuristics", {}), **loose}}
