"""Importing a plugin's own Python modules from their accepted text.

Its own modules are those under `plugin_path`, and those in the package of an installed plugin.
Libraries are imported as usual. No bytecode cache is read, since that goes by times and sizes.
"""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from inferd.runtime.store.files import Files


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._text, self.path)

    def get_data(self, path: str) -> bytes:
        """For `pkgutil.get_data`. The inherited one opens files where a reload does not see it."""
        return Path(path).read_bytes()


class OwnModules:
    """A finder for `sys.meta_path`. Make it before `plugin_path` is added to `sys.path`."""

    def __init__(self, files: Files, plugin_path: Sequence[str]) -> None:
        self._files, self._modules = files, files.snapshot.modules
        self._plugin_path = plugin_path
        self._libraries = {Path(folder) for folder in sys.path} - set(map(Path, plugin_path))
        self._packages: set[str] = set()
        self._named: list[str] = []  # by import statements

    def add_package(self, module: str) -> None:
        self._packages.add(module.partition(".")[0])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        place = self._modules.get(name)
        if place is not None and place.endswith(".py"):
            return self.spec(name, place)
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None and place is not None:  # a namespace package whose folder has gone
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [place]
        elif spec is not None and (place := self._own_place(spec)) is not None:
            if self._files.was_missing(place):
                raise ModuleNotFoundError(f"{place} is new, and waits for a reload", name=name)
            if isinstance(spec.loader, SourceFileLoader):
                spec = self.spec(name, place)
            elif spec.has_location:  # an extension needs its neighbours
                self._files.watch(place)
            else:
                self._modules[name] = place
        return spec

    def spec(self, name: str, path: str) -> ModuleSpec:
        known = self._files.has(path)
        text = self._files.code(path)
        spec = spec_from_file_location(name, path, loader=_Loader(name, path, text))
        assert spec is not None
        self._modules[name] = path
        if not known:
            self._named += _imports(text, spec.parent or "")
        return spec

    def take_the_rest(self) -> None:
        """A function may import a module long after the plugin has loaded."""
        while self._named:
            with suppress(ImportError, KeyError, OSError):
                self._take(self._named.pop())

    def _take(self, name: str) -> None:
        """Find a module and its packages, and run none of them."""
        parts, path = name.split("."), None
        for depth in range(1, len(parts) + 1):
            so_far = ".".join(parts[:depth])
            if so_far in sys.modules and so_far not in self._modules:
                return
            spec = self.find_spec(so_far, path)
            if spec is None:
                self._watch_for(so_far, path or self._plugin_path)
            if spec is None or so_far not in self._modules:
                return
            if not (path := spec.submodule_search_locations):
                return

    def _watch_for(self, missing: str, folders: Sequence[str]) -> None:
        """An optional module that appears later is a change, which only a reload brings in."""
        package, _, name = missing.rpartition(".")
        if name != "*" and name not in getattr(sys.modules.get(package), "__dict__", ()):
            for folder in folders:
                self._files.watch(f"{folder}/{name}.py")
                self._files.watch(f"{folder}/{name}/__init__.py")

    def _own_place(self, spec: ModuleSpec) -> str | None:
        folders = list(spec.submodule_search_locations or ())
        if not spec.has_location and len(folders) != 1:
            return None
        place, top = spec.origin or folders[0], spec.name.partition(".")[0]
        if top in self._packages or top in self._modules:
            return place
        home = Path(folders[0] if folders else place).parent
        inside = any(home.is_relative_to(folder) for folder in self._plugin_path)
        return place if top == spec.name and inside and home not in self._libraries else None


def _imports(text: bytes, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, RecursionError):  # importing it will say why
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{each.name}" for each in node.names)
