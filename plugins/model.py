"""The default plugin: serves the engine's model as it is, tensors in and tensors out."""

from dataclasses import dataclass

from inferd.sdk.plugin import Context, Plugin, Request, Response, decode, plugin_interface_impl


@plugin_interface_impl(name="model", version=1, api="1.0")
class ModelPlugin(Plugin):
    stateless = True

    @dataclass
    class Options:
        pass

    def load(self, context: Context) -> None:
        self._model = context.open_model()
        self.inputs, self.outputs = self._model.inputs, self._model.outputs

    def sync_process(self, request: Request) -> Response:
        return Response(request.encode(*self._model.run(decode(request.msg), request)))
