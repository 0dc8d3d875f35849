"""From an engine's configuration to its loaded plugin."""

import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from inferd.ipc.errors import LoadFailed
from inferd.ipc.messages import EngineInfo, TensorSpec
from inferd.runtime.config.declarations import installed
from inferd.runtime.config.sharing import USERS_CODE
from inferd.runtime.config.tables import check_table, suggest
from inferd.runtime.loader.accepted import AcceptedRegistry
from inferd.runtime.loader.registry import Registry
from inferd.runtime.model.surplus import trim_heap
from inferd.runtime.shared.control import Load, Loaded
from inferd.runtime.store import content
from inferd.runtime.store.files import Files
from inferd.runtime.worker.failures import check
from inferd.runtime.worker.hooks import LoadedPlugin
from inferd.runtime.worker.watching import Watchers
from inferd.runtime.worker.worker import Worker
from inferd.sdk.plugin import Context, Model, Plugin


def load_worker(control: socket.socket, order: Load) -> Worker:
    sys.dont_write_bytecode = True  # the service does not write to plugin_path
    service = order.service
    elsewhere = [*(set(sys.path) - {"", *service.plugin_path}), *filter(None, [service.cache_dir])]
    files = Files(order.store, order.version)
    process = order.engine.process
    registry = AcceptedRegistry(
        service.plugin_path, files, order.folder, order.former, bool(process)
    )
    with files.loading(unwatched=elsewhere):
        try:
            loaded = load_plugin(order, files, registry)
        finally:
            if registry.refused:  # even if it has loaded, since it would choose otherwise alone
                needs = f"it needs {registry.refused[0]}, and {USERS_CODE}"
                raise LoadFailed(f"it cannot share {process!r}: {needs}")
        registry.finish()
    declared = loaded.plugin.declaration
    files.snapshot.algorithm = declared.algorithm_type, declared.version
    snapshot = files.finish()
    worker = Worker(control, order, loaded)
    trim_heap()  # of what loading and the first runs have needed
    worker.announce(Loaded(loaded.info, snapshot))
    return worker


class _Models:
    """Opens the models of one engine."""

    def __init__(self, order: Load, files: Files, registry: Registry) -> None:
        self._order, self._files, self._registry = order, files, registry
        self.opened: list[Model] = []
        self.watchers = Watchers()
        self.named = {name: Path(order.base, path) for name, path in order.engine.models.items()}

    def accept(self, source: Path, sha256: str | None = None) -> Path:
        """Give the copy of a model, which has what the model needs beside it."""
        files = self._files
        is_known = files.has(str(source))
        try:
            copy = files.accept(str(source))
        except OSError as error:
            if not (source.is_file() or source.is_dir()):
                raise LoadFailed(f"the model {source} is not a file or a folder") from None
            raise LoadFailed(f"cannot read {error.filename or source}: {error.strerror}") from None
        if sha256 and (found := files.snapshot.digests[str(source)]) != sha256.lower():
            raise LoadFailed(f"{source} has the SHA-256 {found}, and `sha256` asks for {sha256}")
        if not is_known and copy.is_file():
            try:
                self._accept_parts(source, copy)
            except (LoadFailed, OSError) as error:
                raise LoadFailed(f"cannot load {source}: {error}") from None
        return copy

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
        model = open_model(order, self.accept(source), self._registry, prefix, self.watchers)
        self.opened.append(model)
        return model

    def _accept_parts(self, source: Path, copy: Path) -> None:
        from inferd.sdk.kinds import Framework  # a plugin with no model does without

        suffix = source.suffix.lower().removeprefix(".")
        if not self._registry.offers(Framework.kind, suffix):
            return
        framework = self._registry.find(Framework, suffix)
        if (whole := framework.gather(copy, source)) is not None:
            for part in framework.parts(copy, source):
                self._files.watch(str(part), by=content.digest_if_any)
            self._files.replace(str(source), whole)
        for part in framework.parts(copy, source):
            self._files.accept(str(part))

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
    model = opener.accept(Path(engine.model), engine.sha256) if engine.model else None
    models = opener.opened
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
    if problem := check(plugin):
        raise LoadFailed(problem)
    for name in ("concurrency", "max_streams"):
        if not isinstance(value := getattr(plugin, name), int):
            raise LoadFailed(f"the plugin's {name} must be an integer, not {value!r}")
    info = EngineInfo(
        plugin=cls.declaration.name,
        version=cls.declaration.version,
        stateless=bool(plugin.stateless) and not any(each.stateful for each in models),
        asynchronous=cls.async_process is not Plugin.async_process,
        inputs=_checked(plugin.inputs),
        outputs=_checked(plugin.outputs),
        backend=", ".join(dict.fromkeys(each.backend for each in models)),
    )
    if engine.max_batch > 1 and (cls.batch_process is Plugin.batch_process or info.asynchronous):
        raise LoadFailed(
            f"max_batch needs batch_process and sync_process in plugin {info.plugin!r}"
        )
    if engine.max_batch > 1 and not info.stateless:
        raise LoadFailed("max_batch is for stateless engines, and this one keeps state")
    return LoadedPlugin(plugin, info, models, opener.watchers)


def _checked(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Numbers from numpy will do."""
    try:
        plain = msgspec.to_builtins(tuple(specs), enc_hook=lambda number: number.item())
        return msgspec.convert(plain, tuple[TensorSpec, ...])
    except (AttributeError, TypeError, ValueError):
        like = "TensorSpec('x', 'float32', (None, 4))"
        raise LoadFailed(f"the plugin's tensors must be like [{like}], not {specs!r}") from None
