"""A worker's registry, which finds the same plugins for as long as its snapshot holds."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from inferd.ipc.errors import LoadFailed
from inferd.runtime.loader.registry import Registry, run
from inferd.runtime.loader.sources import Source
from inferd.runtime.shared.memory_files import executable
from inferd.runtime.store import content
from inferd.runtime.store.files import Files
from inferd.runtime.store.modules import OwnModules
from inferd.runtime.store.snapshot import Snapshot
from inferd.sdk.plugin import Component


class AcceptedRegistry(Registry):
    """`scratch` is a folder that it may write to. `former` is the last good version's snapshot.

    For a shared worker it imports `only_built_in` plugins, and notes the others in `refused`.
    """

    def __init__(
        self,
        plugin_path: Sequence[str],
        files: Files,
        scratch: str,
        former: Snapshot | None,
        only_built_in: bool = False,
    ) -> None:
        self.refused: list[str] = []
        self._only_built_in = only_built_in
        self._modules = OwnModules(files, plugin_path)
        if not only_built_in:
            sys.meta_path.insert(0, self._modules)
        super().__init__(plugin_path)
        self._accepted_files, self._snapshot, self._scratch = files, files.snapshot, scratch
        self._former = former.sources if former else {}
        self._settled = [*self._snapshot.sought]
        self._kept = [Source(*each) for each in self._snapshot.sources.items()]

    def finish(self) -> None:
        """Note the places that hold what was sought, with no claim that depends on their text."""
        if not self._accepted_files.is_new:
            return
        self._modules.take_the_rest()
        for source in self._files:
            if source.answers(self._snapshot.sought):
                self._accepted_files.watch(source.place)
        for source, declared in self._imported.items():
            if isinstance(declared, list) and not source.built_in:
                claims = tuple((cls.kind, str(cls.declaration.name)) for cls in declared)
                held = tuple(claim for claim in claims if source.may_hold(*claim))
                self._snapshot.sources[source.place] = held

    def _in_plugin_path(self, kind: str, name: str | None) -> list[Source]:
        if (kind, name) in self._settled or (kind, None) in self._settled:
            return self._kept
        if (kind, name) not in self._snapshot.sought:
            self._snapshot.sought.append((kind, name))
        for source in self._files:
            if not source.claims and (kind, name) in self._former.get(source.place, ()):
                cause = f"{source.place} had the plugin {name!r}, and now declares none"
                raise LoadFailed(f"{cause}; if that is meant, remove the file")
        kept = {source.place for source in self._kept}
        return self._kept + [source for source in self._files if source.place not in kept]

    def _is_proven(self, source: Source) -> bool:
        known = source in self._kept or source.place in self._snapshot.modules
        return known or source.built_in

    def _import(self, source: Source, kind: str) -> list[type[Component]] | str:
        if self._only_built_in and not source.built_in:
            self.refused.append(source.place)
            return "is not built in"
        return super()._import(source, kind)

    def _load(self, source: Source) -> ModuleType:
        if source.place.endswith(".so") and source.is_file:
            return self._load_native(source.place)
        if source.is_file:
            return run(self._modules.spec(source.module_name, source.place))
        if not source.built_in:
            self._modules.add_package(source.place)
        return super()._load(source)

    def _load_native(self, place: str) -> ModuleType:
        """From its own path if that still has the accepted bytes, and otherwise from copies."""
        from inferd.runtime.loader.native import library as native  # which most workers do without

        files, libraries = self._accepted_files, self._snapshot.libraries

        def copy_of(path: str) -> Path | None:
            return executable(files.accept(path)) if path == place or self._is_own(path) else None

        files.accept(place)
        if place not in libraries:
            module, libraries[place] = native.load(place, copy_of)
            for path in filter(self._is_own, libraries[place]):
                files.accept(path)
            return module
        own = [*filter(self._is_own, libraries[place]), place]
        if all(content.digest_if_any(path) == self._snapshot.copies[path] for path in own):
            return native.load(place, copy_of)[0]
        copies = {path: executable(files.accept(path)) for path in own}
        return native.load_copy(place, libraries[place], copies, self._scratch)

    def _is_own(self, library: str) -> bool:
        home = Path(library).parent.resolve()
        return any(home.is_relative_to(Path(folder).resolve()) for folder in self._plugin_path)
