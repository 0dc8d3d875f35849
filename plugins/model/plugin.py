"""The default plugin: serves the engine's model as it is, tensors in and tensors out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from inferd.plugins.model.batching import run_stacked, stacking_key, stacks
from inferd.plugins.model.trial import Trial
from inferd.sdk import InferdError
from inferd.sdk.kinds import Framework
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
        self._context, self._model = context, context.open_model()
        self.inputs, self.outputs = self._model.inputs, self._model.outputs
        self._trial = Trial(self._model)
        if context.max_batch > 1:  # other engines' workers are spared these modules
            from inferd.plugins.model.independence import proven_rows
            from inferd.sdk.scorer import read_metadata

            self._max_rows = proven_rows(self._model, read_metadata(context), context.max_batch)
            self._model.trim()

    def check(self) -> None:
        self._trial.check()

    def sync_process(self, request: Request) -> Response:
        outputs = self._model.run(decode(request.msg), request)
        if not self._trial.answered:
            self._trial.remember(request.msg)
        return Response(request.encode(*outputs))

    def batch_process(self, requests: Sequence[Request]) -> Sequence[Response | Exception]:
        groups: dict[object, dict[Request, Sequence[Any]]] = {}
        for request in requests:
            with suppress(InferdError):
                values = decode(request.msg)
                if key := stacking_key(self._model, values):
                    groups.setdefault(key, {})[request] = values
        results: dict[Request, Sequence[Any]] = {}
        for group in groups.values():
            for stack in stacks(group, self._max_rows):
                if len(stack) > 1:
                    with suppress(InferdError):  # each then runs alone, which shows who is at fault
                        outputs = run_stacked(self._model, [*stack.values()])
                        results.update(zip(stack, outputs, strict=True))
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
        if option not in ("plan", "metadata", "description"):
            super().get_option(session, option, data)
        if option == "plan":
            return msgspec.json.encode(self._model.plan)
        path, source = self._context.model, self._context.model_source
        assert path is not None and source is not None
        framework = self._context.find(Framework, source.suffix.lower()[1:])
        read = framework.metadata if option == "metadata" else framework.describe
        return msgspec.json.encode(read(path), enc_hook=str)
