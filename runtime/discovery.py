"""Finding and importing an engine's plugin. Only workers do this."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

from inferd.ipc.errors import LoadFailed
from inferd.runtime.log import TRACE, log
from inferd.runtime.tables import suggest
from inferd.sdk.plugin import API_VERSION, Plugin


def find_plugin(name: str, version: int | None, plugin_path: Sequence[str]) -> type[Plugin]:
    """The highest version that fits. Files in `plugin_path` go before installed plugins."""
    problems: list[str] = []
    known: set[str] = set()
    for sources in (_files(name, plugin_path), _entry_points(name, known)):
        found = [cls for source in sources for cls in _declared_in(*source, problems)]
        known.update(cls.declaration.name for cls in found)
        fitting = [
            cls
            for cls in found
            if cls.declaration.name == name and version in (None, cls.declaration.version)
        ]
        if fitting:
            return _checked(max(fitting, key=lambda cls: cls.declaration.version))
    what = repr(name) if version is None else f"{name!r} of version {version}"
    raise LoadFailed(
        "; ".join([f"there is no plugin {what}", *(problems or [suggest(name, known)])])
    )


def _files(name: str, folders: Sequence[str]) -> Iterator[tuple[str, Callable[[], ModuleType]]]:
    """Only the files that mention the name, so that a broken neighbour does no harm."""
    sys.path += folders
    for folder in folders:
        for path in sorted(Path(folder).glob("[!.]*.py")):
            text = path.read_bytes()
            if any(f"{quote}{name}{quote}".encode() in text for quote in "'\""):
                yield str(path), partial(_import_file, path)


def _entry_points(name: str, known: set[str]) -> Iterator[tuple[str, Callable[[], ModuleType]]]:
    from importlib.metadata import entry_points  # slow to import, and often not needed

    for entry in entry_points(group="inferd.plugins"):
        known.add(entry.name)
        if entry.name == name:
            yield entry.value, partial(importlib.import_module, entry.module)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"inferd_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _declared_in(
    source: str, load: Callable[[], ModuleType], problems: list[str]
) -> list[type[Plugin]]:
    log.log(TRACE, "importing %s", source)
    try:
        members = vars(load()).values()
    except Exception as error:
        problems.append(f"{source} does not import: {type(error).__name__}: {error}")
        return []
    classes = (each for each in members if isinstance(each, type) and issubclass(each, Plugin))
    return [cls for cls in classes if "declaration" in vars(cls)]


def _checked(cls: type[Plugin]) -> type[Plugin]:
    name, api = cls.declaration.name, cls.declaration.api
    if api != API_VERSION:
        raise LoadFailed(f"plugin {name!r} is for plugin API {api}, and this is {API_VERSION}")
    if (cls.sync_process is Plugin.sync_process) == (cls.async_process is Plugin.async_process):
        raise LoadFailed(f"plugin {name!r} must define one of sync_process and async_process")
    return cls
