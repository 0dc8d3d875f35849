"""The core's settings, each declared once. The manual's reference is generated from these."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferd.ipc.messages import ChannelName


class Size(int):
    """Bytes. A file gives a number, or a string such as "64 MiB"."""


def _doc(text: str, **bounds: Any) -> Meta:
    return Meta(description=text, **bounds)


Seconds = Annotated[float, Meta(gt=0)]
Positive = Annotated[int, Meta(ge=1)]
Id = Annotated[int, Meta(ge=0, le=2**31 - 1)]

IMPORTANCE = {"background": 0, "normal": 1, "critical": 2}


class EngineConfig(Struct, kw_only=True):
    plugin: Annotated[str, _doc("The plugin's name. The default serves `model` as it is.")] = (
        "model"
    )
    version: Annotated[int | None, _doc("The plugin's version, if several are installed.")] = None
    model: Annotated[str | None, _doc("The model's file or folder.")] = None
    sha256: Annotated[
        Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")] | None,
        _doc("Refuse a `model` with another SHA-256. Files beside it are not covered."),
    ] = None
    models: Annotated[
        dict[str, str], _doc("Further model files, by the names that the plugin opens them with.")
    ] = {}
    signature: Annotated[
        str | None, _doc("The signature to serve, of a model that has several.")
    ] = None
    state: Annotated[
        Literal["keep", "reset"] | None,
        _doc("Whether a model's variables outlive a request. By default the model decides."),
    ] = None
    feedback: Annotated[
        dict[str, str], _doc("Outputs, each with the input that it becomes in the next request.")
    ] = {}
    max_batch: Annotated[
        int, _doc("Run queued requests as one, up to this many, or this many rows.", ge=1, le=1024)
    ] = 1
    device: Annotated[str, _doc("Where the model runs.")] = "cpu"
    heuristics: Annotated[
        dict[str, int], _doc("Backend scores for this engine, on top of the service's.")
    ] = {}
    threads: Annotated[int, _doc("Threads for one request.", ge=1, le=1024)] = 1
    options: Annotated[dict[str, Any], _doc("The plugin's own settings.")] = {}
    workers: Annotated[Positive, _doc("Worker processes. Sessions are spread over them.")] = 1
    process: Annotated[
        str | None, _doc("Engines that give the same name share one worker, a thread each.")
    ] = None
    importance: Annotated[
        Literal["background", "normal", "critical"],
        _doc("Who gives way to whom: `background`, `normal` or `critical`."),
    ] = "normal"
    resource: Annotated[
        str | None, _doc("Engines that give the same name take turns. The default is the device's.")
    ] = None
    preload: Annotated[bool, _doc("Start with the service, not on first use.")] = False
    template: Annotated[
        bool, _doc("Fork its workers from the template. Otherwise each is a fresh interpreter.")
    ] = True
    idle_unload: Annotated[
        Seconds | None, _doc("End a worker after this many seconds without use.")
    ] = None
    exclusive: Annotated[
        bool, _doc("The device has one owner: a reload stops the old worker first.")
    ] = False
    hang_timeout: Annotated[
        Seconds, _doc("Kill a worker that spends this many seconds on one call or chunk.")
    ] = 10.0
    reader_timeout: Annotated[
        Seconds, _doc("End a stream that has waited this many seconds for its reader.")
    ] = 10.0
    load_timeout: Annotated[
        Seconds, _doc("Kill a worker that takes this many seconds to load.")
    ] = 120.0
    memory_limit: Annotated[
        Size | None, _doc("Replace a worker, between requests, whose private memory is above this.")
    ] = None
    allow_dumps: Annotated[
        bool,
        _doc("Let users other than root and the service's dump layers, and so see the weights."),
    ] = False
    dump_memory: Annotated[
        Size, _doc("Memory for one session's dumps on their way to the client.")
    ] = Size(32 * 2**20)
    max_in_flight: Annotated[int, _doc("Unanswered calls of one session.", ge=1, le=4096)] = 64
    channels: Annotated[
        tuple[ChannelName, ...], _doc("The channels that clients may use.", min_length=1)
    ] = ("zmq", "lane")
    trust_named_segments: Annotated[
        bool, _doc("Read named segments in place. Shrinking one then kills the worker.")
    ] = False
    allow: Annotated[
        tuple[str | Id, ...], _doc("Further users, by name or id, who may use this engine.")
    ] = ()
    cpus: Annotated[tuple[Id, ...], _doc("The CPUs that its workers run on. Empty means all.")] = ()
    nice: Annotated[
        Annotated[int, Meta(ge=-20, le=19)] | None, _doc("The niceness of its workers.")
    ] = None
    #: The keys that plugins declare. In a file they stand beside those above.
    declared: dict[str, Any] = {}


class Config(Struct, kw_only=True):
    model_path: Annotated[
        tuple[str, ...], _doc("Folders of models. A model that no engine names gets its own.")
    ] = ()
    plugin_path: Annotated[tuple[str, ...], _doc("Folders of plugin files.")] = ()
    cache_dir: Annotated[str | None, _doc("A folder that plugins may write to.")] = None
    state_dir: Annotated[
        str | None, _doc("Keeps the last good versions. The default is `$STATE_DIRECTORY`.")
    ] = None
    group: Annotated[
        str | Id | None, _doc("A group, by name or id, whose members may use every engine.")
    ] = None
    heuristics: Annotated[
        dict[str, int], _doc("Backend scores, by `heuristic::backend::operator[::layout]`.")
    ] = {}
    max_workers: Annotated[Positive, _doc("Workers of all engines together.")] = 64
    max_clients: Annotated[Positive, _doc("Connected clients.")] = 1024
    max_sessions: Annotated[Positive, _doc("Sessions of all clients together.")] = 4096
    max_client_sessions: Annotated[Positive, _doc("Sessions of one client.")] = 256
    memory: Annotated[
        Size | None,
        _doc("The whole service's budget. The default is what its cgroup or the machine leaves."),
    ] = None
    shared_memory: Annotated[
        Size | None, _doc("Shared memory for all results. The default is half of the budget.")
    ] = None
    client_memory: Annotated[
        Size | None,
        _doc("The same for one client. The default is half of `shared_memory`, at most 1 GiB."),
    ] = None
    drain_timeout: Annotated[
        Seconds, _doc("Seconds to finish: for requests at a stop, and for streams at a reload.")
    ] = 10.0
    engines: Annotated[dict[str, EngineConfig], _doc("One table for each engine.")] = {}
