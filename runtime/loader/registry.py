"""From a plugin's name to its checked class. Only workers and short-lived commands do this."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from inspect import isasyncgenfunction, iscoroutinefunction
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from msgspec import Struct

from inferd.ipc.errors import InferdError, LoadFailed
from inferd.runtime.config.tables import suggest
from inferd.runtime.loader import sources
from inferd.runtime.loader.sources import ALGORITHM, Source
from inferd.runtime.shared.log import TRACE, log
from inferd.sdk.plugin import API_VERSION, Component, Plugin

K = TypeVar("K", bound=Component)

_REQUIRED = {
    "jit": "compile",
    "layers": "load",
    "backend": "load",
    "framework": "read",
    "deployment": "package",
}


class Registry:
    """Imports only what may hold the plugin that it is asked for.

    A third party's module is first tried in a process of its own if the registry is `cautious`,
    and always for a backend: every engine with a model asks all backends for their scores.
    """

    def __init__(self, plugin_path: Sequence[str] = (), cautious: bool = False) -> None:
        sys.path += [folder for folder in plugin_path if folder not in sys.path]
        self._plugin_path = plugin_path
        self._cautious = cautious
        self._imported: dict[Source, list[type[Component]] | str] = {}
        self._initialised: set[type[Component]] = set()

    def names(self, kind: str) -> list[str]:
        """Those that are claimed, whether or not they load. Built-in ones come first."""
        places = (*self._installed, *self._in_plugin_path(kind, None))
        claims = (claim for each in places for claim in each.claims)
        return list(dict.fromkeys(name for of, name in claims if of == kind and name))

    def offers(self, kind: str, name: str) -> bool:
        return any(each.may_hold(kind, name) for tier in self._tiers(kind, name) for each in tier)

    def find(self, kind: type[K], name: str, /) -> K:
        cls = self.plugin(kind, name)
        self.initialise(cls)
        return cls()

    def plugin(self, kind: type[K], name: str, version: int | None = None) -> type[K]:
        """The highest version that fits. Files in `plugin_path` go before installed plugins.

        No other plugin stands in for one that is broken, or that two places declare.
        """
        log.log(TRACE, "looking for the %s %r", kind.kind, name)
        what = "plugin" if kind.kind == ALGORITHM else f"{kind.kind} plugin"
        which = repr(name) if version is None else f"{name!r} of version {version}"
        versions: set[int] = set()
        for tier in self._tiers(kind.kind, name):
            try:
                holders = (each for each in tier if each.may_hold(kind.kind, name))
                found = {cls: each for each in holders for cls in self._named(each, kind, name)}
                if chosen := _choose(found, version):
                    return chosen
            except LoadFailed as error:
                raise LoadFailed(f"there is no {what} {which}; {error}") from None
            versions.update(cls.declaration.version for cls in found)
        problems = [f"there is version {each}" for each in sorted(versions)]
        stray = [s.place for s in self._files if Path(s.place).stem == name and not s.claims]
        problems += [f"{place} declares no plugin" for place in stray]
        reasons = "; ".join(problems) or suggest(name, self.names(kind.kind))
        raise LoadFailed(f"there is no {what} {which}; {reasons}")

    def initialise(self, cls: type[Component]) -> None:
        if cls not in self._initialised:
            run_init(cls)
            self._initialised.add(cls)

    @cached_property
    def _installed(self) -> list[Source]:
        return sources.installed()

    @cached_property
    def _files(self) -> list[Source]:
        return sources.files(self._plugin_path)

    def _tiers(self, kind: str, name: str) -> Iterator[list[Source]]:
        yield self._in_plugin_path(kind, name)
        yield self._installed

    def _in_plugin_path(self, kind: str, name: str | None) -> list[Source]:
        return self._files

    def _is_proven(self, source: Source) -> bool:
        return source.built_in

    def _load(self, source: Source) -> ModuleType:
        return load(source)

    def _named(self, source: Source, kind: type[K], name: str) -> list[type[K]]:
        if source not in self._imported:
            self._imported[source] = self._import(source, kind.kind)
        declared = self._imported[source]
        if isinstance(declared, str):
            raise LoadFailed(f"{source.place} {declared}")
        named = [cls for cls in declared if issubclass(cls, kind) and cls.declaration.name == name]
        if not declared and source.is_meant_for(name):
            raise LoadFailed(f"{source.place} declares no plugin")
        if not named and (kind.kind, name) in source.claims:
            raise LoadFailed(f"{source.place} does not declare it")
        return named

    def _import(self, source: Source, kind: str) -> list[type[Component]] | str:
        if (self._cautious or kind == "backend") and not self._is_proven(source):
            from inferd.runtime.loader.inspection import inspect  # rarely needed

            if problem := inspect(source, self._plugin_path).problem:
                return problem
        try:
            return declared_in(source, self._load)
        except LoadFailed as error:
            return str(error)


def _choose(found: Mapping[type[K], Source], version: int | None) -> type[K] | None:
    """A version that is no number could be meant for any, so it is chosen and then rejected."""

    def rank(cls: type[K]) -> float:
        return cls.declaration.version if type(cls.declaration.version) is int else math.inf

    fitting = [cls for cls in found if version is None or rank(cls) in (version, math.inf)]
    if not fitting:
        return None
    chosen = max(fitting, key=rank)
    if reason := objection(chosen):
        raise LoadFailed(f"the one in {found[chosen].place} {reason}")
    if len(places := {found[cls].place for cls in fitting if rank(cls) == rank(chosen)}) > 1:
        raise LoadFailed(f"{' and '.join(sorted(places))} declare the same version; remove one")
    log.log(TRACE, "found version %d in %s", rank(chosen), found[chosen].place)
    return chosen


def load(source: Source) -> ModuleType:
    if not source.is_file:
        return import_module(source.place)
    if source.place.endswith(".so"):
        from inferd.runtime.loader.native import library as native  # which most workers do without

        return native.load(source.place)[0]
    spec = spec_from_file_location(source.module_name, source.place)
    assert spec is not None
    return run(spec)


def run(spec: ModuleSpec) -> ModuleType:
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def declared_in(
    source: Source, load: Callable[[Source], ModuleType] = load
) -> list[type[Component]]:
    """Imports it. The error's text reads on from the source's name."""
    log.log(TRACE, "importing %s", source.place)
    try:
        members = vars(load(source)).values()
    except (Exception, SystemExit) as error:
        log.debug("importing %s failed", source.place, exc_info=True)
        raise LoadFailed(f"does not import: {describe(error)}") from None
    classes = (each for each in members if isinstance(each, type) and issubclass(each, Component))
    return list(dict.fromkeys(cls for cls in classes if "declaration" in vars(cls)))


def objection(cls: type[Component]) -> str | None:
    """Why a declared plugin is rejected. It reads on from the plugin's name."""
    declaration = cls.declaration
    if declaration.api != API_VERSION:
        return f"is for plugin API {declaration.api!r}, and this is {API_VERSION!r}"
    if type(declaration.version) is not int or not isinstance(declaration.name, str):
        return "must have a string for its name and an integer for its version"
    if issubclass(cls, Plugin):
        synchronous = cls.sync_process is not Plugin.sync_process
        asynchronous = cls.async_process is not Plugin.async_process
        streams = cls.stream_process is not Plugin.stream_process
        if synchronous == asynchronous and (synchronous or not streams):
            return "must define one of sync_process and async_process, or only stream_process"
        if not isinstance(declaration.algorithm_type, int | None):
            return "must have an integer for its algorithm_type"
        options = cls.Options
        if options and not is_dataclass(options) and Struct not in getattr(options, "__mro__", ()):
            return "must have a dataclass or a msgspec Struct for its Options"
        for hook in vars(Plugin):
            method = getattr(cls, hook, None)
            if iscoroutinefunction(method) or isasyncgenfunction(method):
                return f"must define {hook} with a plain `def`, since nothing awaits a hook"
    method = _REQUIRED.get(cls.kind)
    if method and sum(method in vars(each) for each in cls.__mro__) < 2:  # the kind has it once
        return f"must define {method}"
    return None


def run_init(cls: type[Component]) -> dict[str, str]:
    name = cls.declaration.name
    log.log(TRACE, "running the init hook of the %s %r", cls.kind, name)
    try:
        libraries = {str(library): str(version) for library, version in (cls.init() or {}).items()}
    except (Exception, SystemExit) as error:
        log.debug("the init hook of %r failed", name, exc_info=True)
        raise LoadFailed(f"the {cls.kind} {name!r} cannot start: {describe(error)}") from None
    log.log(TRACE, "the %s %r reports the libraries %s", cls.kind, name, libraries)
    return libraries


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, InferdError) else f"{type(error).__name__}: {error}"
