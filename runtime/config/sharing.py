"""Which engines may share a worker, as far as their settings tell."""

from collections.abc import Hashable, Iterator, Mapping

from inferd.ipc.errors import ConfigError
from inferd.runtime.config.declarations import GROUP, installed
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.config.tables import check_name

# The settings that the engines of one `process` must agree on, each with the reason.
COMMON = {
    "allow": "a fault in one engine could show its users the data of the other",
    "trust_named_segments": "it lets a client kill the whole worker",
    "nice": "an engine that waits for a CPU can hold up the others",
    "cpus": "an engine that waits for a CPU can hold up the others",
    "importance": "the kernel ranks whole processes when memory runs out",
    "template": "a worker starts in only one way",
}

USERS_CODE = "only inferd's own code runs there, since Python can neither contain nor unload it"


def identity(engine: EngineConfig) -> Hashable:
    """Engines may run in one process if this is the same for them."""
    return engine.process, *(_setting(engine, key) for key in COMMON)


def check(engines: Mapping[str, EngineConfig]) -> None:
    """Refuse an engine that has a `process` and cannot share it safely."""
    firsts: dict[str, str] = {}
    for name, engine in engines.items():
        if engine.process is not None:
            check_name(engine.process, f"engines.{name}.process:")
            first = firsts.setdefault(engine.process, name)
            reasons = *_objections(engine), *_differences(engine, engines[first], first)
            if reasons:
                raise ConfigError(
                    f"engines.{name}.process: it cannot share {engine.process!r}: {reasons[0]}"
                )


def _objections(engine: EngineConfig) -> Iterator[str]:
    found = installed()
    own = (name for name, module in found.entry_points if module.startswith(f"{GROUP}."))
    if engine.plugin not in own:
        yield f"the plugin {engine.plugin!r} is not built in, and {USERS_CODE}"
    if reason := found.declared.unshared.get(engine.plugin):
        yield f"the plugin {engine.plugin!r} {reason}"
    for key, value in engine.declared.items():
        if value and found.declared.settings[key].type == "library":
            yield f"its `{key}` is a library, and {USERS_CODE}"
    if engine.workers > 1:
        yield "a shared worker is one process, and `workers` asks for more"
    if engine.exclusive:
        yield "it is `exclusive`, and only the end of a process is sure to free a device"
    if engine.memory_limit:
        yield "`memory_limit` needs a process of its own, whose memory can be told apart"


def _differences(engine: EngineConfig, other: EngineConfig, others_name: str) -> Iterator[str]:
    for key, reason in COMMON.items():
        if _setting(engine, key) != _setting(other, key):
            yield f"its `{key}` is not that of engine {others_name!r}, and {reason}"


def _setting(engine: EngineConfig, key: str) -> Hashable:
    value: Hashable = getattr(engine, key)
    return frozenset(value) if isinstance(value, tuple) else value
