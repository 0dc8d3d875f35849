"""The plugin behind the engine `npu-codegen`. `inferd.sdk.npu` is its client."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from inferd.plugins.codegen.cache import Cache, key_of
from inferd.plugins.codegen.vela import Vela
from inferd.sdk.npu import Call, VelaSettings
from inferd.sdk.plugin import (
    Context,
    InvalidInput,
    Plugin,
    Request,
    Response,
    decode,
    plugin_interface_impl,
)


@plugin_interface_impl(name="npu-codegen", version=1, api="1.0")
class NpuCodegen(Plugin):
    stateless = True

    @dataclass
    class Options:
        cache_size: Annotated[int, msgspec.Meta(ge=0)] = 64 * 2**20  # bytes in `cache_dir`

    def load(self, context: Context) -> None:
        self._vela = Vela()
        self._versions = dict(self._vela.init())
        folder = context.cache_dir
        self._cache = folder and Cache(folder / "npu-codegen", context.options.cache_size)

    def sync_process(self, request: Request) -> Response:
        if request.operation != Call.COMPILE:
            raise InvalidInput(f"there is no call {request.operation}; use inferd.sdk.npu")
        try:
            arguments = msgspec.convert(decode(request.msg), tuple[bytes, str, dict[str, Any]])
        except msgspec.ValidationError as error:
            raise InvalidInput(f"expected a model, an accelerator and settings: {error}") from None
        return Response(request.encode(*self._compile(*arguments)))

    def _compile(self, model: bytes, accelerator: str, table: dict[str, Any]) -> tuple[Any, bool]:
        settings = {**msgspec.to_builtins(VelaSettings.of(table)), "accelerator": accelerator}
        key = key_of(model, self._versions, settings)
        if self._cache and (files := self._cache.get(key)):
            return files, True
        files = self._vela.compile({"model.tflite": model}, settings)
        if self._cache:
            self._cache.put(key, files)
        return files, False
