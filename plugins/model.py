"""The default plugin: serves the engine's model as it is, tensors in and tensors out."""

from dataclasses import dataclass

import msgspec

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

    def sync_process(self, request: Request) -> Response:
        return Response(request.encode(*self._model.run(decode(request.msg), request)))

    def release(self, session: PluginSession, data: DataInfo, is_full_unload: bool) -> None:
        self._model.forget(session)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        if option != "plan":
            super().get_option(session, option, data)
        return msgspec.json.encode(self._model.plan)
