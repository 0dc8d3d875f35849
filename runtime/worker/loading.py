"""From an engine's configuration to its loaded plugin."""

import os
import socket
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec

from inferd.ipc import packets
from inferd.ipc.errors import LoadFailed
from inferd.ipc.messages import EngineInfo, TensorSpec, pack
from inferd.runtime import sealed
from inferd.runtime.config.tables import check_table
from inferd.runtime.control import Accepted, Load, Loaded
from inferd.runtime.loader.registry import Registry
from inferd.runtime.worker.hooks import LoadedPlugin
from inferd.runtime.worker.worker import Worker
from inferd.sdk.plugin import Context, Model, Plugin


@cache
def _registry(*plugin_path: str) -> Registry:
    """One for the worker, so that no plugin's file runs twice."""
    return Registry(plugin_path)


def take_model(source: str, plugin_path: Sequence[str]) -> sealed.SealedFile:
    """A sealed copy of a model, with whatever it keeps in other files."""
    from inferd.sdk.kinds import Framework  # a plugin with no model does without

    alone, registry = sealed.take(source), _registry(*plugin_path)
    suffix = Path(source).suffix.lower().removeprefix(".")
    if not registry.offers(Framework.kind, suffix):
        return alone
    with os.fdopen(os.memfd_create("inferd-model"), "wb") as file:
        try:
            framework = registry.find(Framework, suffix)
            if (chunks := framework.gather(sealed.path_of(alone.fd), Path(source))) is None:
                return alone
            file.writelines(chunks)
            file.flush()
        except (LoadFailed, OSError) as error:
            raise LoadFailed(f"cannot load {source}: {error}") from None
        os.close(alone.fd)
        return sealed.take(str(sealed.path_of(file.fileno())))


def load_worker(control: socket.socket, order: Load, fds: Sequence[int]) -> Worker:
    """`fds` has the engine's accepted model, if there is one yet."""
    sys.dont_write_bytecode = True  # the service does not write to plugin_path
    model_fd, sha256 = fds[0] if fds else None, None
    if model_fd is None and order.engine.model is not None:
        model_fd, sha256 = take_model(order.engine.model, order.service.plugin_path)
    loaded = load_plugin(order, None if model_fd is None else sealed.path_of(model_fd))
    if model_fd is not None and sha256 is not None:
        packets.send(control, pack(Accepted(order.name, sha256)), [model_fd])
    worker = Worker(control, order, loaded)
    code = getattr(sys.modules.get(type(loaded.plugin).__module__), "__file__", None)
    worker.announce(Loaded(loaded.info, sealed.stamp(code or "")))
    return worker


def load_plugin(order: Load, model: Path | None) -> LoadedPlugin:
    engine, base, cache_dir = order.engine, Path(order.base), order.service.cache_dir
    registry = _registry(*order.service.plugin_path)
    cls = registry.plugin(Plugin, engine.plugin, engine.version)
    registry.initialise(cls)
    options = engine.options
    if cls.Options is not None:
        options = check_table(options, cls.Options, f"engines.{order.name}.options", base)
    models: list[Model] = []

    def open_model(name: str | None = None) -> Model:
        from inferd.runtime.model.opening import open_model  # a plugin with no model does without

        if model is None or name is not None:
            raise LoadFailed(f"plugin {engine.plugin!r} needs the engine to name a `model`")
        models.append(open_model(order, model, registry))
        return models[-1]

    plugin = cls()
    plugin.load(
        Context(
            engine=order.name,
            options=options,
            model=model,
            model_source=Path(engine.model) if engine.model else None,
            device=engine.device,
            threads=engine.threads,
            folder=base,
            cache_dir=Path(cache_dir) if cache_dir else None,
            service_dir=Path(order.folder),
            open_model=open_model,
            find=registry.find,
            max_batch=engine.max_batch,
        )
    )
    if not isinstance(plugin.concurrency, int):
        raise LoadFailed(f"the plugin's concurrency must be an integer, not {plugin.concurrency!r}")
    info = EngineInfo(
        plugin=cls.declaration.name,
        version=cls.declaration.version,
        stateless=bool(plugin.stateless) and not any(each.stateful for each in models),
        asynchronous=cls.async_process is not Plugin.async_process,
        inputs=_checked(plugin.inputs),
        outputs=_checked(plugin.outputs),
        backend=models[0].backend if models else "",
    )
    return LoadedPlugin(plugin, info, models)


def _checked(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Numbers from numpy will do."""
    try:
        plain = msgspec.to_builtins(tuple(specs), enc_hook=lambda number: number.item())
        return msgspec.convert(plain, tuple[TensorSpec, ...])
    except (AttributeError, TypeError, ValueError):
        like = "TensorSpec('x', 'float32', (None, 4))"
        raise LoadFailed(f"the plugin's tensors must be like [{like}], not {specs!r}") from None
