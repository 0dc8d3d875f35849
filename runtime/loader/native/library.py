"""C plugins. A shared object becomes a `Plugin` class, and is from then on like any other."""

import mmap
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import CDLL, Structure, addressof, byref, c_char, c_char_p, c_size_t, c_void_p
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, ClassVar

from inferd.ipc.block import Block
from inferd.ipc.codec import encode_spans
from inferd.ipc.datainfo import Borrowed, Data, DataInfo, spans_of
from inferd.ipc.errors import InvalidInput, LoadFailed
from inferd.ipc.messages import TensorSpec
from inferd.ipc.segment import map_at
from inferd.runtime.loader.native import abi
from inferd.runtime.loader.native.call import Call, address_of, send
from inferd.runtime.shared import sockets
from inferd.runtime.shared.memory_files import path_of
from inferd.sdk.plugin import (
    API_VERSION,
    Callback,
    Context,
    Declaration,
    Plugin,
    PluginSession,
    Request,
    Response,
)

SYMBOL = "PLUGIN_INTERFACE"

CopyOf = Callable[[str], Path | None]  # the stored copy of a file that may be overwritten

_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


class _Link(Structure):
    """The start of `struct link_map` in <link.h>, which is the same in glibc and musl."""

    _fields_ = [("base", c_size_t), ("name", c_char_p), ("dynamic", c_void_p), ("next", c_void_p)]


def load(path: str, copy_of: CopyOf = lambda path: None) -> tuple[ModuleType, list[str]]:
    """Make a module of the shared object, and list the libraries that came in with it."""
    try:
        library = _open(path, copy_of)
    except OSError as error:
        raise LoadFailed(str(error).removeprefix(f"{path}: ")) from None
    module = ModuleType(f"inferd_plugin_{Path(path).stem}_so")
    vars(module).update(__file__=path, Native=_plugin_class(library, module.__name__))
    sys.modules[module.__name__] = module
    return module, list(_loaded_after(library))


def load_copy(
    path: str, libraries: Sequence[str], copies: Mapping[str, Path], scratch: str
) -> ModuleType:
    """Load a plugin whose files have changed. `copies` has it, and those libraries that have one.

    The linker looks for libraries beside the path that it is given, so that tree is rebuilt in
    `scratch`. A plugin may open more files beside itself later. So the tree's root is a descriptor,
    which stays open and afterwards stands for the real root.
    """
    with TemporaryDirectory(sockets.SCRATCH, f"w{os.getpid()}-", scratch) as tree:
        root_fd = os.open(tree, os.O_PATH)
        root = str(path_of(root_fd))
        for each in (path, *libraries):
            Path(tree + each).parent.mkdir(parents=True, exist_ok=True)
            Path(tree + each).symlink_to(copies.get(each, each))
        for folder in {Path(each).parent for each in copies}:
            for other in folder.glob("*"):  # the linker remembers a folder that it did not find
                with suppress(FileExistsError):
                    Path(f"{tree}{other}").symlink_to(other)
        for each in reversed(libraries):
            if each in copies:  # for a plugin that names their folder outright
                with suppress(OSError):
                    CDLL(root + each, os.RTLD_LAZY | os.RTLD_LOCAL)
        module, _ = load(root + path)
    real = os.open("/", os.O_PATH)
    os.dup2(real, root_fd, inheritable=False)
    os.close(real)
    return module


def _open(path: str, copy_of: CopyOf) -> CDLL:
    """Every symbol that the plugin needs is bound now, and not at its first use."""
    threads = set(Path("/proc/self/task").iterdir())
    library = CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
    if threads.issuperset(Path("/proc/self/task").iterdir()):  # a thread's writes could be lost
        for each in (path, *_loaded_after(library)):
            if copy := copy_of(each):
                with copy.open("rb") as file:
                    _detach(Path(each).resolve(), file.fileno())
    return library


def _loaded_after(library: CDLL) -> Iterator[str]:
    link = _Link.from_address(library._handle)
    while link.next:
        link = _Link.from_address(link.next)
        if link.name.startswith(b"/"):
            yield os.fsdecode(link.name)


def _detach(file: Path, copy_fd: int) -> None:
    """Put copies in the place of a file's pages, so that writing to the file changes no code.

    Loading a copy of the file would be simpler, but a plugin finds its libraries by its own path.
    Pages that the linker has not changed come from the stored copy, which all workers share.
    """
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, offset, _, _, *name = os.fsdecode(line).split(maxsplit=5)
        if name != [str(file)] or rights[0] != "r" or rights[3] != "p":
            continue
        start, end = (int(each, 16) for each in span.split("-"))
        pages, at = memoryview((c_char * (end - start)).from_address(start)), int(offset, 16)
        with mmap.mmap(copy_fd, 0, prot=mmap.PROT_READ) as accepted:
            unchanged = accepted.find(pages, at, at + len(pages)) == at
        if unchanged:
            _map_over(start, end, rights, copy_fd, at)
            continue
        with os.fdopen(os.memfd_create("inferd-plugin"), "wb") as copy:
            copy.write(pages)
            copy.flush()
            _map_over(start, end, rights, copy.fileno(), 0)


def _map_over(start: int, end: int, rights: str, fd: int, offset: int) -> None:
    protection = sum(_PROTECTIONS.get(right, 0) for right in rights)
    if not map_at(start, end - start, protection, mmap.MAP_PRIVATE, fd, offset):
        raise LoadFailed("cannot map a copy of its pages")


def _plugin_class(library: CDLL, module: str) -> type[Plugin]:
    try:
        entry = abi.Entry((SYMBOL, library))
    except AttributeError:
        raise LoadFailed(f"missing symbol {SYMBOL}, which PLUGIN_INTERFACE_IMPL defines") from None
    label = c_char_p()
    pointer = entry(byref(label))
    api, _, name = _text(label.value).partition(" inferd-plugin:")
    if not name:
        raise LoadFailed(f"its {SYMBOL} is not from the PLUGIN_INTERFACE_IMPL of aie_plugin.h")
    # A plugin for another API has another layout. The registry refuses it by its declaration.
    hooks, size = (pointer[0], _size_of(library)) if api == API_VERSION else (abi.Plugin(), 0)
    members = {
        "__module__": module,
        "__doc__": _text(hooks.summary),
        "declaration": Declaration(name, hooks.version, api, hooks.algorithm_type or None),
        "hooks": hooks,
    }
    methods = {
        "sync_process": NativePlugin.process_now,
        "async_process": NativePlugin.process_later,
        "stream_process": NativePlugin.process_in_chunks,
        "reset": NativePlugin.reset_session,
    }
    for hook, method in methods.items():
        if getattr(abi.Plugin, hook).offset < size and getattr(hooks, hook):
            members[hook] = method
    return type("Native", (NativePlugin,), members)


def _size_of(library: CDLL) -> int:
    """Say where the plugin's struct ends, since `aie_plugin` grows from release to release."""
    try:
        return int(abi.Size((f"{SYMBOL}_SIZE", library))())
    except AttributeError:
        raise LoadFailed(
            f"missing symbol {SYMBOL}_SIZE; build it again with this release's aie_plugin.h, and "
            "if it has a linker version script, export that symbol too"
        ) from None


class NativePlugin(Plugin):
    hooks: ClassVar[abi.Plugin]

    def load(self, context: Context) -> None:
        hooks = self.hooks
        (self._options,) = encode_spans([context.options], Block.private, lambda block: False)
        self._context = abi.Context(
            context.engine.encode(),
            abi.Data(address_of(self._options), self._options[2]),
            _path(context.model),
            context.device.encode(),
            _path(context.folder),
            _path(context.cache_dir),
            _path(context.service_dir),
            context.threads,
        )
        if hooks.load:
            call = Call()
            _drop(call.finish(hooks.load(call.address, addressof(self._context))))
        self.stateless = hooks.stateless
        self.concurrency = hooks.concurrency or Plugin.concurrency
        if type(self).stream_process is not Plugin.stream_process:  # or its struct may end sooner
            self.max_streams = hooks.max_streams or Plugin.max_streams
        self.inputs = [_spec(hooks.inputs[i]) for i in range(hooks.input_count)]
        self.outputs = [_spec(hooks.outputs[i]) for i in range(hooks.output_count)]
        self._process = hooks.sync_process or hooks.async_process

    def unload(self) -> None:
        if self.hooks.unload:
            self.hooks.unload()

    def prepare(self, session: PluginSession, data: DataInfo) -> Data | None:
        session.state = abi.Session(session.id, session.uid, session.pid)
        return _run(self.hooks.prepare, session, data) if self.hooks.prepare else None

    def release(self, session: PluginSession, data: DataInfo, is_full_unload: bool) -> None:
        if self.hooks.release:
            _drop(_run(self.hooks.release, session, data, 0, is_full_unload))

    def set_option(self, session: PluginSession, option: int | str, data: DataInfo) -> None:
        if not self.hooks.set_option:
            return super().set_option(session, option, data)
        return _drop(_run(self.hooks.set_option, session, data, option))

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> Data | None:
        if not self.hooks.get_option:
            return super().get_option(session, option, data)
        return _run(self.hooks.get_option, session, data, option)

    def reset_session(self, session: PluginSession) -> None:
        _drop(_run(self.hooks.reset, session, Borrowed(spans_of(b""))))

    def process_now(self, request: Request) -> Response:
        call, address = _call_for(request)
        return Response(call.finish(self._process(call.address, address)))

    def process_later(self, request: Request, callback: Callback) -> None:
        call, address = _call_for(request)
        call.callback = callback
        if code := self._process(call.address, address):
            send(call.address, code)

    def process_in_chunks(self, request: Request) -> Iterator[Response]:
        hooks, stream = self.hooks, abi.Stream()
        lender, address = _call_for(request)  # so that every chunk has the same request
        try:
            while True:
                call = Call(request)
                chunk = call.finish(hooks.stream_process(call.address, address, addressof(stream)))
                if stream.ended:
                    return _drop(chunk)
                yield Response(chunk)
                stream.index += 1
        finally:
            if hooks.stream_close:
                hooks.stream_close(address, addressof(stream))
            lender.finish(0)


def _call_for(request: Request) -> tuple[Call, int]:
    operation = _int64(request.operation)
    call = Call(request)
    call.request.id, call.request.operation = request.id, operation
    return call, call.lend(request.session.state, request.msg)


def _run(
    hook: Any, session: PluginSession, data: DataInfo, option: int | str = 0, *more: object
) -> Data:
    if isinstance(option, int):
        named = abi.Option(None, _int64(option))
    elif "\0" in option:
        raise InvalidInput(f"a C plugin cannot read the zero in the option name {option!r}")
    else:
        named = abi.Option(option.encode())
    call = Call()
    call.request.option = named
    return call.finish(hook(call.address, call.lend(session.state, data), *more))


def _drop(result: Data) -> None:
    if isinstance(result, DataInfo):
        result.free()


def _int64(number: int) -> int:
    if number >= 2**63:  # which ctypes would wrap around
        raise InvalidInput(f"{number} does not fit in the int64_t of a C plugin")
    return number


def _spec(spec: abi.TensorSpec) -> TensorSpec:
    name = _text(spec.name)
    if spec.dtype not in abi.DTYPES:
        raise LoadFailed(f"the tensor {name!r} has dtype {spec.dtype}, which is not an aie_dtype")
    sizes = (spec.shape[i] for i in range(spec.rank))
    shape = tuple(None if size < 0 else size for size in sizes) if spec.rank >= 0 else None
    return TensorSpec(name, abi.DTYPES[spec.dtype], shape, spec.scale or None, spec.zero_point)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _path(path: Path | None) -> bytes | None:
    return None if path is None else os.fsencode(path)
