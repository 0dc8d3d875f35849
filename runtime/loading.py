"""From an engine's configuration to its loaded plugin."""

from pathlib import Path

from inferd.ipc.errors import LoadFailed
from inferd.ipc.messages import EngineInfo
from inferd.runtime.control import Load
from inferd.runtime.discovery import find_plugin
from inferd.runtime.settings import EngineConfig
from inferd.runtime.tables import check_table, suggest
from inferd.sdk.plugin import Context, Model, Plugin


def load_plugin(order: Load, model: Path | None) -> tuple[Plugin, EngineInfo]:
    engine, base, cache = order.engine, Path(order.base), order.service.cache_dir
    cls = find_plugin(engine.plugin, engine.version, order.service.plugin_path)
    options = engine.options
    if cls.Options is not None:
        options = check_table(options, cls.Options, f"engines.{order.name}.options", base)
    models: list[Model] = []

    def open_model() -> Model:
        models.append(_open_model(engine, model))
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
            cache_dir=Path(cache) if cache else None,
            service_dir=Path(order.folder),
            open_model=open_model,
        )
    )
    return plugin, EngineInfo(
        plugin=cls.declaration.name,
        version=cls.declaration.version,
        stateless=bool(plugin.stateless),
        asynchronous=cls.async_process is not Plugin.async_process,
        inputs=tuple(plugin.inputs),
        outputs=tuple(plugin.outputs),
        backend=models[0].backend if models else "",
    )


def _open_model(engine: EngineConfig, accepted: Path | None) -> Model:
    from importlib.metadata import entry_points  # slow to import, and often not needed

    if engine.model is None or accepted is None:
        raise LoadFailed(f"plugin {engine.plugin!r} needs the engine to name a `model`")
    if engine.device != "cpu":
        raise LoadFailed(f"there is no device {engine.device!r}; {suggest(engine.device, ['cpu'])}")
    path, frameworks = Path(engine.model), entry_points(group="inferd.frameworks")
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in frameworks.names:
        raise LoadFailed(f"{path} has no known format; {suggest(suffix, frameworks.names)}")
    model: Model = frameworks[suffix].load()(accepted, path, engine.threads)
    return model
