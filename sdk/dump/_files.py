"""Dumps as files: on disk, or in chunks for the process's callback."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inferd.ipc.errors import InferdError
from inferd.ipc.messages import Dump
from inferd.sdk.dump import _format as formats
from inferd.sdk.dump._config import DumpConfig, Source, load
from inferd.sdk.dump._records import LayerRecord
from inferd.sdk.dump._tap import Body, DumpError, log, report_loss

#: The size of ACL's `acldumpChunk` on a 64-bit machine, without its data.
CHUNK_HEADER = 4120


@dataclass(frozen=True)
class DumpChunk:
    """A chunk has the next bytes of a file. The callback may keep it."""

    #: The absolute path that the file would have had, under 4,096 bytes. With no configuration, it
    #: starts at the working folder.
    file_name: str
    #: The length of `data_buf`.
    buf_len: int
    #: True when the file is whole. A file that is lost midway gets no last chunk.
    is_last_chunk: bool
    #: Always -1, for "append".
    offset: int
    #: Always 0.
    flag: int
    #: A header, a table of statistics, or at most 1 MiB of a tensor.
    data_buf: bytes


DumpCallback = Callable[[DumpChunk, int], int | None]


class Outlet:
    """The outlet has what the dump calls have set up, and the losses that none has reported."""

    _first: str
    _losses: int

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def note_loss(self, problem: str) -> None:
        with self._lock:
            self._first, self._losses = self._first or problem, self._losses + 1

    def raise_losses(self) -> None:
        with self._lock:
            first, losses, self._first, self._losses = self._first, self._losses, "", 0
        if losses:
            raise DumpError(first + (f" (and {losses - 1} more; see the log)" * (losses > 1)))

    def _reset(self) -> None:
        self.initialised = False
        self.callback: DumpCallback | None = None
        self.calling = threading.Lock()  # held while the callback gets one request's files
        self._lock = threading.Lock()
        self._first, self._losses = "", 0


outlet = Outlet()


class Files:
    """Turns dumps into files. Without `on_disk`, they are for the callback alone."""

    def __init__(self, config: DumpConfig, on_disk: bool = True) -> None:
        formats.header_type()  # a missing library is an error now, and not a loss later
        self._config, self._on_disk = config, on_disk
        self._second, self._claimed = time.time(), False
        self._seen: set[str] = set()
        self._unchecked = set(filter(None, config.models))

    @classmethod
    def of(cls, source: Source) -> "Files":
        return cls(load(source))

    def selection(self, engine: str) -> Dump | None:
        return self._config.models.get(engine) or self._config.models.get(None)

    def fail(self, problem: str) -> None:
        outlet.note_loss(problem)

    def take(self, body: Body) -> None:
        layers = body.layers()
        self._check_names(body.engine, layers)
        with outlet.calling:
            if (callback := outlet.callback) is not None:
                for layer in layers:
                    self._call(callback, body, *self._file(body, layer))
                return
            if layers and self._on_disk:
                self._claim_folder()
        for layer in layers if self._on_disk else ():
            _write(*self._file(body, layer))

    def warn_of_unknown(self, opened: str, engines: Callable[[], Collection[str]]) -> None:
        """Warn once, when a session has opened, since a client may never close."""
        names, self._unchecked = self._unchecked - {opened}, set()
        with suppress(InferdError):  # the session will tell if the service has gone
            if names and (unknown := sorted(names - set(known := engines()))):
                problem = "dump_list names %s, but the service's engines are %s"
                log.warning(problem, unknown, sorted(known))

    def warn_of_unseen(self) -> None:
        if unseen := [name for name in self._config.models if name and name not in self._seen]:
            log.warning("dump_list names %s, of which no request was dumped", unseen)

    @property
    def _folder(self) -> Path:
        return self._config.path / time.strftime("%Y%m%d%H%M%S", time.localtime(self._second))

    def _claim_folder(self) -> None:
        """Make the folder of the first second that no other dump has taken."""
        while not self._claimed:
            try:
                self._folder.mkdir(parents=True)
                self._claimed = True
            except FileExistsError:
                self._second += 1

    def _check_names(self, engine: str, layers: Iterable[LayerRecord]) -> None:
        wanted = self.selection(engine)
        first = engine not in self._seen
        self._seen.add(engine)
        if first and wanted and wanted.layers:
            found = {name for layer in layers for name in (layer.name, layer.part_of)}
            if missing := [name for name in wanted.layers if name not in found]:
                log.warning("the first dump of %r has no layers named %s", engine, missing)

    def _file(self, body: Body, layer: LayerRecord) -> tuple[Path, Iterator[bytes]]:
        folder = self._folder / "0" / formats.safe_name(body.engine) / str(body.model_id)
        # With the pid as its stream, no name is that of another process's file.
        path = folder / str(body.notice.step) / formats.file_name(layer, os.getpid())
        if layer.tensors[0].statistics is not None:
            return Path(f"{path}.csv"), iter([formats.statistics_table(layer)])
        return path, _contents(body, layer)

    def _call(self, callback: DumpCallback, body: Body, path: Path, parts: Iterator[bytes]) -> None:
        """A chunk that the callback fails on is not given again. Those after it still are."""
        data: bytes | None = next(parts)
        failed = False
        while data is not None:
            following = next(parts, None)  # so that only a sound file gets a last chunk
            chunk = DumpChunk(str(path), len(data), following is None, -1, 0, data)
            try:
                code = callback(chunk, CHUNK_HEADER + len(data))
                failure = f"returned {code!r}" if code else None
            except BaseException as error:
                failure = f"raised {error!r}"
            if failure and not failed:
                failed = True
                report_loss(body, self, f"the callback {failure} for {path.name}")
            data = following


def _contents(body: Body, layer: LayerRecord) -> Iterator[bytes]:
    yield formats.header(layer)
    for tensor in layer.tensors:
        yield from map(bytes, body.tensor(tensor))


def _write(path: Path, parts: Iterator[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            file.writelines(parts)
    except Exception:
        path.unlink()
        raise
