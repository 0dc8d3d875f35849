"""What plugin authors import.

A worker makes one instance of its plugin and calls every hook on one thread, so a plugin needs no
lock of its own unless it starts threads.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from msgspec import Struct
from numpy.typing import NDArray

from inferd.ipc.allocator import Allocator
from inferd.ipc.block import Block
from inferd.ipc.codec import decode, encode, encode_inline, encode_spans
from inferd.ipc.datainfo import Data, DataInfo, Inline
from inferd.ipc.errors import InvalidInput, PluginError
from inferd.ipc.messages import MAX_INLINE, TensorSpec
from inferd.ipc.pool import Pool
from inferd.ipc.strings import string_array

__all__ = [
    "API_VERSION",
    "Callback",
    "Component",
    "Context",
    "DataInfo",
    "Declaration",
    "Finder",
    "InvalidInput",
    "Layer",
    "Model",
    "ModelOpener",
    "Placement",
    "Plan",
    "Plugin",
    "PluginError",
    "PluginSession",
    "Request",
    "Response",
    "TensorSpec",
    "decode",
    "encode",
    "plugin_interface_impl",
    "string_array",
]

API_VERSION = "1.0"


@dataclass(frozen=True)
class Declaration:
    """What `plugin_interface_impl` was given."""

    name: str
    version: int
    api: str
    algorithm_type: int | None = None


class Component:
    """What algorithms have in common with the plugins of `inferd.sdk.kinds`."""

    kind: ClassVar[str]
    declaration: ClassVar[Declaration]

    @classmethod
    def init(cls) -> Mapping[str, str]:
        """Import the libraries that the plugin needs, and return their versions by name.

        It runs before the plugin's first use in a process. An exception rejects the plugin.
        """
        return {}


K = TypeVar("K", bound=Component)


class Finder(Protocol):
    def __call__(self, kind: type[K], name: str, /) -> K:
        """A new instance of the plugin, as in `find(Jit, "vela")`. Raises `LoadFailed`."""


class Layer(Struct, frozen=True):
    """One step of a run. Its arrays are only lent.

    Attributes:
        kernels: What computed these values, such as "litert-reference".
        part_of: The model's own layer, if this is only a step inside it.
    """

    name: str
    operator: str
    kernels: str
    inputs: Sequence[tuple[TensorSpec, NDArray[Any]]]
    outputs: Sequence[tuple[TensorSpec, NDArray[Any]]]
    part_of: str = ""


class Placement(Struct, frozen=True):
    """Where one operator of a model runs, and why.

    Attributes:
        scores: Those of every backend that could run it.
        overrides: The `heuristic::` key behind a score, by backend.
    """

    name: str
    operator: str
    layout: str
    part: int
    backend: str
    scores: dict[str, int]
    overrides: dict[str, str]


class Plan(Struct, frozen=True):
    """How a model was opened."""

    framework: str
    device: str
    operators: list[Placement]
    notes: list[str]


class Model(Protocol):
    """A model that is loaded on a device."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    backend: str
    plan: Plan

    #: True if a run depends on earlier ones. Each session then has a state of its own.
    stateful: bool

    def run(self, inputs: Sequence[Any], request: "Request | None" = None) -> list[NDArray[Any]]:
        """Check the inputs and run. With `request`, outputs may be written straight to its pool.

        A stateful model goes on from the state of the request's session. With no request, it
        starts afresh. If the request is being dumped, so are the model's layers.
        """

    def forget(self, session: "PluginSession") -> None:
        """Drop the session's state. Otherwise that happens some time after the session ends."""

    def trim(self) -> None:
        """Give back the memory that large requests have left. The worker calls this by itself."""


class ModelOpener(Protocol):
    def __call__(self, which: str | Path | None = None, /, **settings: Any) -> Model:
        """Open the engine's `model`, the one with this name in its `models`, or the one at a Path.

        `settings` take the place of the engine's, as in `feedback={"stateN": "state"}`. The
        engine's own `feedback`, `signature` and `state` are for its `model` alone. In a dump, the
        layers of any other model start with its name.
        """


@dataclass(frozen=True)
class Context:
    """What `load` is told about its engine.

    Attributes:
        engine: The engine's name.
        options: An instance of the plugin's `Options`, or a dict if it declares none.
        model: The accepted copy of the model's file or folder, which never changes. It has the
            original's name, on a path that differs when the content does.
        model_source: The configured file, for its name and its neighbours.
        device: The engine's setting `device`.
        threads: The engine's setting `threads`.
        folder: Where relative paths in the configuration start.
        cache_dir: A folder that the plugin may write to, if the service has one.
        service_dir: The folder to give a `Client`, to call another engine.
        open_model: Opens a model on the engine's device.
        find: Gives a plugin of another kind.
        max_batch: The most requests that `batch_process` gets at once.
        models: The configured path of each of the engine's `models`, by name.
        accept: Call it in `load` for any other file or folder, such as labels. It returns the path
            of a copy, which only a reload changes, and raises `OSError` as `open` does. Copies lie
            beside each other as their originals do.
    """

    engine: str
    options: Any
    model: Path | None
    model_source: Path | None
    device: str
    threads: int
    folder: Path
    cache_dir: Path | None
    service_dir: Path
    open_model: ModelOpener
    find: Finder
    max_batch: int
    models: Mapping[str, Path]
    accept: Callable[[str | Path], Path]


@dataclass(eq=False)
class PluginSession:
    """One client's session. `state` is the plugin's own; `uid` and `pid` come from the kernel."""

    id: int
    uid: int
    pid: int
    state: Any = field(default_factory=dict)
    _unpadded_strings: bool = field(default=False, init=False, repr=False)


class Response(Struct, eq=False):
    """An answer. A DataInfo in it passes to the client, and is no longer the plugin's."""

    result: Data = b""


class Request(Struct, Allocator, eq=False):
    """One call from a client. `alloc`, `empty` and `encode` make room for its answer.

    Attributes:
        operation: The number that the client gave to `process` or `submit`.
        msg: The client's buffer, which is read-only and borrowed until the answer. `decode` gives
            the values that `infer` sent.
        session: The session that it belongs to.
        dumping: Whether the client has asked for this request's layers.
    """

    id: int
    operation: int
    msg: DataInfo
    session: PluginSession
    _pool: Pool
    dumping: bool = False
    _job: Any = None

    @property
    def cancelled(self) -> bool:
        """True once nobody waits for the answer. Any thread may read it, and as often as it likes.

        That is after a cancel, the deadline, or the end of the session or its client. The plugin
        may then answer with anything, or raise: the caller gets neither.
        """
        return self._job is not None and self._job.ask_if_cancelled()

    def encode(self, *values: object) -> DataInfo:
        """A buffer with these values, for a `Response`. An array from `empty` is not copied."""
        if raw := encode_inline(values):
            return Inline(raw)
        unpadded = self.session._unpadded_strings
        return DataInfo(encode_spans(values, self._block, self._shareable, unpadded))

    def publish(self, name: str, *outputs: Any, inputs: Sequence[Any] = ()) -> None:
        """Show arrays as the layer `name`, if the request is being dumped. It never raises."""

    def report(self, layers: Iterable[Layer]) -> None:
        """`publish`, for layers whose tensors have names and scales of their own."""

    def _block(self, length: int) -> Block:
        return Block.private(length) if length <= MAX_INLINE else self._pool.block(length)

    def _shareable(self, block: Block) -> bool:
        return self._pool.owns(block)


Callback = Callable[[Response | BaseException], None]


class Plugin(Component):
    """An algorithm. Define `sync_process` or `async_process`, `stream_process`, or both kinds.

    Every other hook is optional.

    No hook is an `async def`. An exception in a hook fails that one call: `InvalidInput` and
    `LimitExceeded` reach the client as they are, and any other as `PluginError`.
    """

    kind = "algorithm"

    #: A dataclass or msgspec Struct that the engine's `options` table must fit.
    Options: ClassVar[type[Any] | None] = None

    #: True if no answer depends on an earlier request, so that one may be sent again after a crash.
    stateless: bool = False

    #: The most requests that `async_process` holds at once. Others wait their turn in the queue.
    concurrency: int = 1024

    #: The most streams that run at once, a chunk of each in turn. Others wait in the queue.
    max_streams: int = 1

    #: The tensors that clients see as `session.inputs` and `session.outputs`.
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()

    def load(self, context: Context) -> None:
        """Runs once in each worker, before any session."""

    def check(self) -> None:
        """Raise if the plugin cannot answer, as by trying a request that is known to be good.

        It runs after `load`, where a failure refuses the engine. It runs again when requests fail,
        and a failure then replaces the worker. It must change no session's state.
        """

    def unload(self) -> None:
        """Runs last, when the worker exits in good order."""

    def prepare(self, session: PluginSession, data: DataInfo) -> Data | None:
        """Start a session. The client gets the result as `session.prepared`."""
        return None

    def release(self, session: PluginSession, data: DataInfo, is_full_unload: bool) -> None:
        """End a session, also one whose client died. `is_full_unload` marks the worker's last."""

    def reset(self, session: PluginSession) -> None:
        """Start the session's own state afresh. Its options stay. Its models are reset for it.

        By default, a plugin that is not `stateless` refuses.
        """
        if not self.stateless:
            raise InvalidInput(f"plugin {self.declaration.name!r} cannot reset a session")

    def sync_process(self, request: Request) -> Response:
        """Answer a request."""
        raise InvalidInput(f"plugin {self.declaration.name!r} only streams, so call `stream`")

    def stream_process(self, request: Request) -> Iterable[Response]:
        """Answer a `stream` as a generator, in which each `yield Response(...)` is one chunk.

        Other hooks may run between two chunks. A cancel closes the generator, so free what it holds
        in a `finally`. The request's input stays readable until the generator has ended.
        """
        raise NotImplementedError

    def batch_process(self, requests: Sequence[Request]) -> Sequence[Response | Exception]:
        """Answer several queued requests at once, in order, each as `sync_process` would.

        It is called only if the engine sets `max_batch`. If it raises, each request goes to
        `sync_process` alone.
        """
        raise NotImplementedError

    def async_process(self, request: Request, callback: Callback) -> None:
        """Answer later, once and from any thread, with `callback(response_or_error)`."""
        raise NotImplementedError

    def set_option(self, session: PluginSession, option: int | str, data: DataInfo) -> None:
        """Set an option of one session, by number or name. By default it refuses."""
        raise InvalidInput(f"plugin {self.declaration.name!r} has no option {option!r}")

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> Data | None:
        """Give an option of one session, by number or name. By default it refuses."""
        raise InvalidInput(f"plugin {self.declaration.name!r} has no option {option!r}")


P = TypeVar("P", bound=type[Plugin])


def plugin_interface_impl(
    *, name: str, version: int, api: str, algorithm_type: int | None = None
) -> Callable[[P], P]:
    """Declare a class as a plugin.

    Args:
        name: What an engine's `plugin` names. Write it as a literal.
        version: The plugin's own. An engine gets the highest, unless it sets `version`.
        api: The plugin API version that it was written for: `"1.0"`.
        algorithm_type: The number by which `inferd.sdk.aie` finds it.
    """

    def declare(cls: P) -> P:
        if not issubclass(cls, Plugin):
            raise TypeError("plugin_interface_impl is for a subclass of Plugin")
        cls.declaration = Declaration(name, version, api, algorithm_type)
        return cls

    return declare
