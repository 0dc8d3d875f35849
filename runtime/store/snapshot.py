"""What an engine has loaded. These types are stored, so `record` says how they may change."""

from msgspec import Struct

from inferd.runtime.config.settings import EngineConfig


class Snapshot(Struct):
    """Paths are absolute, and are those of the originals. A file's content goes by its SHA-256."""

    version: str  # names the folder of its copies
    lasting: bool = False  # whether that is in `state_dir`
    digests: dict[str, str | None] = {}  # what a reload compares; None for a file that was missing
    copies: dict[str, str] = {}  # what later workers read
    folders: dict[str, list[str]] = {}  # the files in each folder that was accepted
    modules: dict[str, str] = {}  # the path of each module that is not a library's
    sought: list[tuple[str, str | None]] = []  # plugins by kind and name; None for all of a kind
    sources: dict[str, tuple[tuple[str, str], ...]] = {}  # what each file or module supplied
    libraries: dict[str, list[str]] = {}  # what the linker loaded with each C plugin
    algorithm: tuple[int | None, int] = (None, 0)  # the plugin's algorithm type and version


class Setup(Struct):
    """These settings decide which files an engine loads."""

    engine: EngineConfig
    plugin_path: tuple[str, ...]
    base: str  # of relative paths
    installation: int = 0  # changes when inferd is upgraded, or installed plugins come or go


class Version(Struct):
    """An engine has loaded with this setup and these files."""

    setup: Setup
    snapshot: Snapshot
