"""The MODEL_OR_ENGINE argument."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from inferd.runtime.config.declarations import installed, plugin_of
from inferd.runtime.supervisor import storage
from inferd.sdk import Client, Service

CONNECT_TIME = 2.0


def is_model(target: str) -> bool:
    """A file of an unknown format counts too, so that the error is about its format."""
    suffix, known = Path(target).suffix.lower(), installed()
    if suffix in (*known.formats, *known.declared.suffixes):
        return True
    return bool(suffix) and os.path.isfile(target)  # noqa: PTH113 (the name may be too long)


@contextmanager
def connect(
    target: str,
    config: str | None,
    folder: str | None,
    settings: Mapping[str, Any] | None = None,
    state_dir: str = "",
) -> Iterator[tuple[Client, str]]:
    """A client and an engine's name. A model file or a configuration gets a private service.

    `settings` are those of the engine that a model file becomes, in place of a configuration.
    A private service has this `state_dir` or none, so that it leaves the last good versions alone.
    """
    models = [target] if is_model(target) else []
    with ExitStack() as stack:
        os.environ[storage.OVERRIDE] = state_dir
        stack.callback(os.environ.pop, storage.OVERRIDE, None)
        if models and settings and Path(target).exists():  # or the service says so, below
            engines = {
                Path(target).stem: {"model": target, "plugin": plugin_of(target), **settings}
            }
            folder = str(stack.enter_context(Service(config={"engines": engines})).dir)
        elif models or config:
            folder = str(stack.enter_context(Service(models, config)).dir)
        client = stack.enter_context(Client(folder))
        client.status(CONNECT_TIME)  # a person at a terminal does not wait for a service to appear
        yield client, Path(target).stem if models else target
