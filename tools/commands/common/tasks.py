"""The tasks that plugins declare, through which commands use engines for pictures or sounds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from inferd.runtime.config import declarations
from inferd.runtime.loader.registry import Registry
from inferd.runtime.shared.log import printable
from inferd.sdk import InferdError, InvalidInput, Session
from inferd.sdk.kinds import Framework
from inferd.sdk.metadata import Metadata
from inferd.sdk.task import Input, Result, Task, Wish
from inferd.tools.commands.common.files import is_npy, read_npy, read_raw


@cache
def of(plugin: str) -> Task | None:
    name = declarations.installed().declared.tasks.get(plugin)
    return resolve_name(name)() if name else None


def taking(path: Path) -> dict[str, Task]:
    """The tasks that take such a file as their input, by plugin."""
    plugins = () if is_npy(path) else declarations.installed().declared.tasks
    return {each: task for each in plugins if (task := of(each)) and task.takes(path)}


def plugin_of(model: Path, inputs: Sequence[str], options: Mapping[str, Any]) -> str:
    """The plugin that a model file needs for these inputs."""
    tasks = next(filter(None, map(taking, map(Path, inputs))), None)
    if (plugin := declarations.plugin_of(model)) != "model" or not tasks:
        return plugin
    metadata = _metadata(model) if len(tasks) > 1 else Metadata()
    return max(tasks, key=lambda each: tasks[each].suits(metadata, options))


def _metadata(model: Path) -> Metadata:
    os.environ.update(declarations.installed().declared.environment)
    with suppress(InferdError, OSError, ValueError):  # which the engine will report
        return Registry().find(Framework, model.suffix.lower()[1:]).metadata(model)
    return Metadata()


def read(path: Path) -> Input:
    if is_npy(path):
        return Input(path, read_npy(path))
    return Input(path, read_raw(path) if path.suffix.lower() in (".pcm", ".raw") else None)


def run(
    task: Task, session: Session, inputs: Sequence[str], wish: Wish
) -> Iterator[tuple[str, Result]]:
    """Each input's name with its result, as soon as that is there."""
    engine, plugin, paths = session.engine, session.info.plugin, list(map(Path, inputs))
    if not inputs:
        raise InvalidInput(f"engine {engine!r} runs {plugin}, and needs at least one file")
    for path in paths:
        if (takers := [*taking(path)]) and plugin not in takers:
            raise InvalidInput(f"{path} is for {takers[0]}, and engine {engine!r} runs {plugin}")
    names = (bytes(path).decode(errors="backslashreplace") for path in paths)  # JSON is UTF-8
    return zip(names, task.run(session, map(read, paths), wish), strict=True)


def as_text(task: Task, name: str, result: Result) -> str:
    return "\n".join(map(printable, task.show(name, result.fields)))
