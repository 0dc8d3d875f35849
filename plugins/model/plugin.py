"""The default plugin: serves the engine's model as it is, tensors in and tensors out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from inferd.plugins.model.batching import check_batching, run_stacked, stacking_key
from inferd.sdk import InferdError
from inferd.sdk.plugin import (
    Context,
    DataInfo,
    Plugin,
    PluginSession,
    Request,
    Response,
    decode,
    plugin_interface_impl,
)


@plugin_interface_impl(name="model", version=1, api="1.0")
class ModelPlugin(Plugin):
    """Serves the engine's model as it is."""

    stateless = True  # unless the model is stateful

    @dataclass
    class Options:
        pass

    def load(self, context: Context) -> None:
        self._model = context.open_model()
        self.inputs, self.outputs = self._model.inputs, self._model.outputs
        if context.max_batch > 1:
            check_batching(self._model)

    def sync_process(self, request: Request) -> Response:
        return Response(request.encode(*self._model.run(decode(request.msg), request)))

    def batch_process(self, requests: Sequence[Request]) -> Sequence[Response | Exception]:
        groups: dict[object, dict[Request, Sequence[Any]]] = {}
        for request in requests:
            with suppress(InferdError):
                values = decode(request.msg)
                if key := stacking_key(self._model, values):
                    groups.setdefault(key, {})[request] = values
        results: dict[Request, Sequence[Any]] = {}
        for group in groups.values():
            if len(group) > 1:
                with suppress(InferdError):  # each runs alone then, which shows whose fault it is
                    outputs = run_stacked(self._model, [*group.values()])
                    results.update(zip(group, outputs, strict=True))
        return [self._answer(request, results.get(request)) for request in requests]

    def _answer(self, request: Request, outputs: Sequence[Any] | None) -> Response | Exception:
        try:
            if outputs is None:
                return self.sync_process(request)
            return Response(request.encode(*outputs))
        except Exception as error:
            return error

    def release(self, session: PluginSession, data: DataInfo, is_full_unload: bool) -> None:
        self._model.forget(session)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        if option != "plan":
            super().get_option(session, option, data)
        return msgspec.json.encode(self._model.plan)
