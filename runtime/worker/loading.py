"""From an engine's configuration to its loaded plugin."""

import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from inferd.ipc import packets
from inferd.ipc.errors import LoadFailed
from inferd.ipc.messages import EngineInfo, TensorSpec, pack
from inferd.runtime.config.declarations import installed
from inferd.runtime.config.tables import check_table, suggest
from inferd.runtime.loader.accepted import AcceptedRegistry
from inferd.runtime.loader.registry import Registry
from inferd.runtime.shared.control import Load, Loaded, Share, await_message, decoder
from inferd.runtime.store import sealed
from inferd.runtime.store.files import Files
from inferd.runtime.worker.hooks import LoadedPlugin
from inferd.runtime.worker.worker import Worker
from inferd.sdk.plugin import Context, Model, Plugin

_decoder = decoder(Share)


def load_worker(control: socket.socket, order: Load) -> Worker:
    sys.dont_write_bytecode = True  # the service does not write to plugin_path
    service = order.service
    elsewhere = [*(set(sys.path) - {"", *service.plugin_path}), *filter(None, [service.cache_dir])]
    files = Files(order.snapshot, partial(_share, control))
    registry = AcceptedRegistry(service.plugin_path, files, order.folder)
    with files.watching(except_in=elsewhere):
        loaded = load_plugin(order, files, registry)
    registry.finish()
    declared = loaded.plugin.declaration
    files.snapshot.algorithm = declared.algorithm_type, declared.version
    snapshot = files.finish()
    worker = Worker(control, order, loaded)
    worker.announce(Loaded(loaded.info, snapshot))
    return worker


def _share(control: socket.socket, sha256: str, offered: int | None) -> int:
    """The server sends a loading worker nothing but the answers to these."""
    fds = [] if offered is None else [offered]
    packets.send(control, pack(Share(sha256)), fds)
    packets.close_all(fds)
    return await_message(control, _decoder)[1][0]


class _Models:
    """Opens the models of one engine."""

    def __init__(self, order: Load, files: Files, registry: Registry) -> None:
        self._order, self._files, self._registry = order, files, registry
        self.opened: list[Model] = []
        self.named = {name: Path(order.base, path) for name, path in order.engine.models.items()}

    def accept(self, source: Path) -> Path:
        try:
            return self._files.accept(str(source), partial(self._with_parts, source))
        except OSError as error:
            if not source.is_file():
                raise LoadFailed(f"the model {source} is not a file") from None
            raise LoadFailed(f"cannot read the model {source}: {error.strerror}") from None

    def open(self, which: str | Path | None = None, /, **settings: Any) -> Model:
        from inferd.runtime.model.opening import open_model  # a plugin with no model does without

        order, source = self._order, self._source(which)
        if which is not None:
            settings = {"feedback": {}, "signature": None, "state": None, **settings}
        known = installed().declared.settings
        declared = order.engine.declared | {
            key: settings.pop(key) for key in {*settings} & {*known}
        }
        engine = replace(order.engine, model=str(source), declared=declared, **settings)
        for key, value in declared.items():
            if key in known and known[key].names_a_file(value):
                self._files.watch(value)
        name = which.stem if isinstance(which, Path) else which
        prefix = f"{name}/" if name else ""  # of its layers in a dump
        order = replace(order, engine=engine)
        model = open_model(order, self.accept(source), self._registry, prefix)
        self.opened.append(model)
        return model

    def _with_parts(self, source: Path, alone: sealed.SealedFile) -> sealed.SealedFile:
        """One copy of a model and of what it keeps in other files, which a reload compares too."""
        from inferd.sdk.kinds import Framework  # a plugin with no model does without

        suffix = source.suffix.lower().removeprefix(".")
        if not self._registry.offers(Framework.kind, suffix):
            return alone
        try:
            framework = self._registry.find(Framework, suffix)
            with self._files.watching():
                if (chunks := framework.gather(sealed.path_of(alone.fd), source)) is None:
                    return alone
                whole = sealed.hold(chunks)
        except (LoadFailed, OSError) as error:
            raise LoadFailed(f"cannot load {source}: {error}") from None
        os.close(alone.fd)
        return whole

    def _source(self, which: str | Path | None) -> Path:
        engine = self._order.engine
        if isinstance(which, Path):
            return Path(self._order.base, which)
        if which is None and engine.model is not None:
            return Path(engine.model)
        if which in self.named:
            return self.named[which]
        needs = f"plugin {engine.plugin!r} needs the engine to name"
        if which is None:
            raise LoadFailed(f"{needs} a `model`")
        raise LoadFailed(f"{needs} {which!r} in its `models`; {suggest(which, self.named)}")


def load_plugin(order: Load, files: Files, registry: Registry) -> LoadedPlugin:
    engine, base, cache_dir = order.engine, Path(order.base), order.service.cache_dir
    opener = _Models(order, files, registry)
    model, models = opener.accept(Path(engine.model)) if engine.model else None, opener.opened
    for source in opener.named.values():
        opener.accept(source)
    cls = registry.plugin(Plugin, engine.plugin, engine.version)
    registry.initialise(cls)
    options = engine.options
    if cls.Options is not None:
        options = check_table(options, cls.Options, f"engines.{order.name}.options", base)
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
            open_model=opener.open,
            find=registry.find,
            max_batch=engine.max_batch,
            models=opener.named,
            accept=lambda path: files.accept(str(base / path)),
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
        backend=", ".join(dict.fromkeys(each.backend for each in models)),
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
