"""Where plugins are, and which ones each place claims to hold. Nothing is imported to tell.

An entry point claims the plugin that it is named after. A file claims those that its source
declares, and for a name that is computed, any name that it spells out in quotes. A shared object
claims the names that follow a marker in its bytes.
"""

import ast
import mmap
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from inferd.runtime.config import declarations

ALGORITHM = "algorithm"
KINDS = ("jit", "device", "layers", "backend", "framework", "deployment", ALGORITHM)

_DECORATORS = {f"register_{kind}": kind for kind in KINDS[:-1]}
_DECORATORS["plugin_interface_impl"] = ALGORITHM
_UNREADABLE = SyntaxError, ValueError, RecursionError, MemoryError
_MARKER = re.compile(rb"inferd-plugin:([ -~]{1,256})\0")


class Source(Struct, frozen=True):
    """A file in `plugin_path`, or an installed module."""

    place: str  # an absolute path, or a module's name
    claims: tuple[tuple[str, str | None], ...]  # kind and name; None if only running would tell
    unfinished: bool = False  # it looks like the start of a plugin's file, and names none

    @property
    def is_file(self) -> bool:
        return self.place.startswith("/")

    @property
    def built_in(self) -> bool:
        return self.place.startswith(f"{declarations.GROUP}.")

    @property
    def module_name(self) -> str:
        return f"inferd_plugin_{Path(self.place).stem}" if self.is_file else self.place

    def is_meant_for(self, name: str) -> bool:
        return self.unfinished and _is_named_after(Path(self.place).stem, name)

    def may_hold(self, kind: str, name: str) -> bool:
        if self.is_meant_for(name):
            return True
        if (kind, None) not in self.claims:
            return (kind, name) in self.claims
        text = _read(Path(self.place))
        return any(f"{quote}{name}{quote}".encode() in text for quote in "'\"")

    def answers(self, sought: Iterable[tuple[str, str | None]]) -> bool:
        """Whether it may hold one of these plugins. No name stands for any of that kind."""
        kinds = {kind for kind, _ in self.claims}
        return any(self.may_hold(kind, name) if name else kind in kinds for kind, name in sought)


def files(plugin_path: Sequence[str]) -> list[Source]:
    """A name that starts with an underscore is for a module that plugins share."""
    folders = dict.fromkeys(Path(folder).absolute() for folder in plugin_path)
    paths = (path for folder in folders for path in sorted(folder.glob("[!._]*")))
    return [_examine(path) for path in paths if path.suffix in (".py", ".so")]


def _examine(path: Path) -> Source:
    if path.suffix == ".so":
        claims = _marked(path)
        return Source(str(path), tuple(claims), unfinished=not claims)
    found = tuple(_claims(text := _read(path)))
    named = any(name for _, name in found)
    return Source(str(path), found, unfinished=not named and _is_unfinished(text))


def _is_unfinished(text: bytes) -> bool:
    """Any other module may share a plugin's name by chance, as a `model.py` would."""
    try:
        return not ast.parse(text).body or b"inferd.sdk.plugin" in text or b"sdk.kinds" in text
    except _UNREADABLE:
        return True


def _is_named_after(stem: str, name: str) -> bool:
    """As "my_plugin" and "my-plugin_v2" are after "my-plugin"."""
    pattern = re.escape(name.replace("-", "_")) + r"([._]?v?\d+)?"
    return re.fullmatch(pattern, stem.replace("-", "_")) is not None


def installed() -> list[Source]:
    claims: dict[str, list[tuple[str, str]]] = {}
    for entry, module in declarations.installed().entry_points:
        kind, _, name = entry.partition(".")
        claim = (kind, name) if name and kind in KINDS else (ALGORITHM, entry)
        claims.setdefault(module, []).append(claim)
    sources = [Source(module, tuple(each)) for module, each in claims.items()]
    return sorted(sources, key=lambda source: (not source.built_in, source.place))


def entry_name(kind: str, name: str) -> str:
    return name if kind == ALGORITHM else f"{kind}.{name}"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:  # importing it will say why
        return b""


def _marked(path: Path) -> list[tuple[str, str]]:
    if not path.is_file():
        return []
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return [(ALGORITHM, name.decode()) for name in dict.fromkeys(_MARKER.findall(data))]
    except (OSError, ValueError):  # loading it will say why
        return []


def _claims(text: bytes) -> Iterator[tuple[str, str | None]]:
    mentioned = {kind for decorator, kind in _DECORATORS.items() if decorator.encode() in text}
    try:
        nodes = list(ast.walk(ast.parse(text))) if mentioned else []
    except _UNREADABLE:  # importing it will say why
        nodes = []
    called = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if kind := _DECORATORS.get(getattr(call.func, "id", getattr(call.func, "attr", ""))):
            given = next((each.value for each in call.keywords if each.arg == "name"), None)
            called.add(kind)
            yield kind, str(given.value) if isinstance(given, ast.Constant) else None
    yield from ((kind, None) for kind in sorted(mentioned - called))
