"""Damaging files, as failing flash and cut-off copies do. All are in the run's own folder."""

import hashlib
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from inferd.runtime.store import record
from inferd.runtime.store.store import Store
from inferd.runtime.supervisor import storage
from inferd.tools.commands.stress.workload import SHARING

_WEIGHTS = bytes(range(1, 256)) * 64
_ENGINES = {
    "probe": f'model = "weights.bin", sha256 = "{hashlib.sha256(_WEIGHTS).hexdigest()}"',
    **{name: f'model = "{name}.bin", process = "shared"' for name in SHARING},
}
# A stop can outlast a short timeout, which excuses any hang. So one engine has a long timeout.
_HANG_TIMEOUTS = {**dict.fromkeys(_ENGINES, 2.0), SHARING[-1]: 10.0}
_TABLES = [
    f'{name} = {{plugin = "probe", hang_timeout = {_HANG_TIMEOUTS[name]}, {more}}}'
    for name, more in _ENGINES.items()
]


class Damage:
    """The service must be a private one, with `state_dir` as its own."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.state_dir = folder / "state"
        self._folder, self._random = folder, random.Random(seed)
        self._store = Store(str(self.state_dir / storage.NAME))
        self._config = folder / "inferd.toml"
        self._originals: dict[Path, bytes] = {}
        self._damaged: set[Path] = set()

    def make_built_in(self, models: Mapping[str, Path]) -> str:
        """Write the built-in engines' files, and return the path of their configuration.

        It also has an engine for each of these models, and they share a worker.
        """
        paths = {name: json.dumps(str(path), ensure_ascii=False) for name, path in models.items()}
        more = [f'{name} = {{model = {path}, process = "models"}}' for name, path in paths.items()]
        # As one line, so that no part of it is a valid file.
        config, text = self._config, f"engines = {{{', '.join(_TABLES + more)}}}\n"
        self._originals = {config: text.encode(), self._folder / "weights.bin": _WEIGHTS}
        for path, data in self._originals.items():
            self._replace(path, data)
        for engine in SHARING:
            self.update(engine)
        return str(config)

    def update(self, engine: str) -> None:
        """Give one of `SHARING` other files, with which it may share its worker again."""
        self._replace(self._folder / f"{engine}.bin", self._random.randbytes(64))

    def set_budget(self, memory: int | None) -> None:
        """Set `memory` in the built-in configuration."""
        line = f"memory = {memory}" if memory else ""
        self._replace(self._config, self._originals[self._config] + line.encode())

    def in_store(self) -> bool:
        """Damage the record or an accepted copy. Say whether there was one."""
        copies = self._accepted_copies()
        victim = self._random.choice([Path(self._store.root, record.NAME), *copies])
        with suppress(FileNotFoundError):  # the service changes the store meanwhile
            self._spoil(victim)
            self._damaged.add(victim)
            return True
        return False

    @contextmanager
    def of_an_original(self) -> Iterator[Path | None]:
        """Damage one of the built-in engine's files for a while, but never its last good bytes."""
        copies = self._accepted_copies()
        is_stored = any(each.name == "weights.bin" for each in copies)  # a damaged one is dropped
        if not (self._originals and is_stored) or self._damaged.intersection(copies):
            yield None
            return
        victim = self._random.choice(list(self._originals))
        self._spoil(victim)
        try:
            yield victim
        finally:
            self._replace(victim, self._originals[victim])

    def _accepted_copies(self) -> list[Path]:
        try:
            found = record.read(self._store)
        except record.Damaged:
            return []
        snapshots = [each.snapshot for each in found.versions.values()] if found else []
        return [self._store.place(each.version, path) for each in snapshots for path in each.copies]

    def _spoil(self, path: Path) -> None:
        """Empty it, or leave zeros in its second half, or cut it there, or delete it."""
        data = path.read_bytes()
        half = data[: len(data) // 2]
        spoilt = self._random.choice([b"", half, half.ljust(len(data), b"\0"), None])
        if spoilt is None:
            path.unlink()
        else:
            self._replace(path, spoilt)

    def _replace(self, path: Path, data: bytes) -> None:
        """Writing in place would change the weights under the workers that have mapped them."""
        (draft := self._folder / "draft").write_bytes(data)
        draft.replace(path)
