"""What an engine has loaded.

Files can be overwritten at any time, with anything. So an engine's first worker works from copies,
and notes them in a snapshot. Once it has loaded, every later worker starts from that snapshot. A
reload compares it with the disk, and replaces it as a whole or not at all.
"""

from msgspec import Struct

CODE = "code"  # stands in for a path: all the Python files together have one copy


class Snapshot(Struct):
    """Paths are absolute. A file's content goes by its SHA-256."""

    digests: dict[str, str | None] = {}  # what a reload compares; None for a file that was missing
    copies: dict[str, str] = {}  # what later workers read
    modules: dict[str, str] = {}  # the path of each module that is not a library's
    sought: list[tuple[str, str | None]] = []  # plugins by kind and name; None for all of a kind
    sources: dict[str, tuple[tuple[str, str], ...]] = {}  # what each file or module supplied
    libraries: dict[str, list[str]] = {}  # what the linker loaded with each C plugin
    algorithm: tuple[int | None, int] = (None, 0)  # the plugin's algorithm type and version
