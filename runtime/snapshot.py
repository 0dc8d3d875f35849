"""What an engine has loaded.

Files can be overwritten at any time, with anything. So an engine's first worker works from copies,
and notes them in a snapshot. Once it has loaded, every later worker starts from that snapshot. A
reload compares it with the disk, and replaces it as a whole or not at all.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct

from inferd.runtime.loader.sources import Source

CODE = "code"  # stands in for a path: all the Python files together have one copy


class Snapshot(Struct):
    """Paths are absolute. A file's content goes by its SHA-256."""

    digests: dict[str, str | None] = {}  # what a reload compares; None for a file that was missing
    copies: dict[str, str] = {}  # what later workers read
    modules: dict[str, str] = {}  # the path of each module that is not a library's
    sought: list[tuple[str, str | None]] = []  # plugins by kind and name; None for all of a kind
    sources: list[Source] = []  # the files in `plugin_path` that supplied them
    libraries: dict[str, list[str]] = {}  # what the linker loaded with each C plugin
    algorithm: tuple[int | None, int] = (None, 0)  # the plugin's algorithm type and version

    def holds(self, digest: Callable[[str], str | None], plugins: Iterable[Source]) -> bool:
        """Whether the disk has the same files, and no new one with a plugin that was sought."""
        if any(each.place not in self.digests and each.answers(self.sought) for each in plugins):
            return False
        return all(digest(path) == sha256 for path, sha256 in self.digests.items())
