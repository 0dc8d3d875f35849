"""What installed packages declare about their plugins. It is data, so the server can read it.

An entry point says that a plugin exists. A manifest in the folder of that entry point's module says
what the service must know without running the plugin: see `Manifest`.
"""

import configparser
import logging
import sys
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from inferd.ipc.errors import ConfigError
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.config.tables import check_table

GROUP = "inferd.plugins"
MANIFEST = "inferd-plugins.toml"

_TYPES: dict[str, Any] = {
    "text": str,
    "path": str,
    "library": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "scalar": str | int | float | bool,
    "anything": Any,
}
_TYPE = f"^((list|table) of )*({'|'.join(_TYPES)})$"


class Setting(Struct):
    """A key of an engine's table, which plugins read as an attribute of their `Target`."""

    type: Annotated[str, Meta(pattern=_TYPE)]
    doc: str = ""
    default: Any = None
    keys: str | None = None  # for a table: the list setting that must have each of its keys

    @property
    def unset(self) -> Any:
        empty: dict[str, Any] = {"list": (), "table": {}}
        return empty.get(self.type.partition(" ")[0]) if self.default is None else self.default

    @property
    def annotation(self) -> Any:
        *containers, element = self.type.split(" of ")
        kind = _TYPES[element]
        for each in reversed(containers):
            kind = GenericAlias(*((list, kind) if each == "list" else (dict, (str, kind))))
        return kind if containers else kind | None

    def names_a_file(self, value: Any) -> bool:
        """A library's bare name is for the linker to find."""
        return bool(value) and (self.type == "path" or (self.type == "library" and "/" in value))


class Manifest(Struct):
    """The tables of a manifest. A plugin is named as its entry point is."""

    settings: dict[str, Setting] = {}
    imports: dict[str, list[str]] = {}  # by plugin or suffix: what the template imports for it
    environment: dict[str, str] = {}  # of every process that runs plugins
    suffixes: dict[str, str] = {}  # with the plugin that serves such a file, in place of "model"
    refusals: dict[str, dict[str, str]] = {}  # by suffix: why its models take no such setting
    devices: dict[str, list[str]] = {}  # each with the settings that together imply it
    resources: dict[str, str] = {}  # by device: the `resource` of an engine that names none
    engines: dict[str, dict[str, Any]] = {}  # that every service has
    unshared: dict[str, str] = {}  # by plugin: why it cannot share a worker
    tasks: dict[str, str] = {}  # by plugin: the `Task` with which commands show its results


class Installed:
    """`entry_points` has each plugin's name with its module."""

    def __init__(self, search_path: Sequence[str]) -> None:
        self.entry_points = list(_entry_points(search_path))

    @property
    def formats(self) -> list[str]:
        """These are the suffixes that frameworks read."""
        names = (name.partition(".") for name, _ in self.entry_points)
        return sorted({f".{name}" for kind, _, name in names if kind == "framework"})

    @cached_property
    def declared(self) -> Manifest:
        """This merges all the manifests."""
        whole, modules = Manifest(), dict.fromkeys(module for _, module in self.entry_points)
        for folder in dict.fromkeys(filter(None, map(_folder_of, modules))):
            if (path := folder / MANIFEST).is_file():
                for name, table in msgspec.structs.asdict(_read_manifest(path)).items():
                    getattr(whole, name).update(table)
        return whole


@cache
def _installed_in(*search_path: str) -> Installed:
    return Installed(search_path)


def installed(afresh: bool = False) -> Installed:
    """The template looks once for all its workers, and ends when packages change."""
    if afresh:
        _installed_in.cache_clear()
    return _installed_in(*sys.path)


def plugin_of(model: str | Path) -> str:
    """Name the plugin for a model that is given without a configuration."""
    return installed().declared.suffixes.get(Path(model).suffix.lower(), "model")


def device_of(engine: EngineConfig) -> str:
    """Give the device that an engine names, or else one that its settings imply."""
    manifest = installed().declared
    settings = {key: each.unset for key, each in manifest.settings.items()} | engine.declared
    implied = (name for name, keys in manifest.devices.items() if all(map(settings.get, keys)))
    return next(implied, engine.device) if engine.device == "cpu" else engine.device


def _entry_points(search_path: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Read them without `importlib.metadata`, whose imports would stay in every process."""
    seen = set()
    for folder in search_path:
        for record in sorted(Path(folder).glob("*-info")):
            package, file = record.stem.partition("-")[0].lower(), record / "entry_points.txt"
            if package not in seen and file.is_file() and GROUP in (text := file.read_text()):
                parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
                parser.optionxform = str  # type: ignore[assignment, method-assign]
                parser.read_string(text)
                for name, value in parser.items(GROUP) if GROUP in parser else ():
                    yield name, value.partition(":")[0].strip()
            seen.add(package)


def _folder_of(module: str) -> Path | None:
    """Find it without importing the packages above it, as `importlib.util.find_spec` would."""
    parts, folders = module.split("."), None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
        try:
            spec = next(filter(None, (each.find_spec(name, folders) for each in finders)))
        except (StopIteration, ImportError, KeyError):  # loading the plugin will say why
            return None
        folders = spec.submodule_search_locations
    return Path(spec.origin).parent if spec.origin else None


def _read_manifest(path: Path) -> Manifest:
    """One package's mistake must not stop the engines of the others."""
    try:
        manifest = check_table(tomllib.loads(path.read_text("utf-8-sig")), Manifest, "", path)
        if taken := set(manifest.settings) & set(EngineConfig.__struct_fields__):
            raise ConfigError(f"settings.{min(taken)}: every engine has that setting already")
    except (ConfigError, OSError, ValueError) as error:
        logging.getLogger("inferd").error("passing over %s: %s", path, error)
        return Manifest()
    return manifest
