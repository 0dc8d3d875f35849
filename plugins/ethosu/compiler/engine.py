"""The plugin behind the engine `npu-codegen`. `inferd.sdk.npu` is its client."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions, version
from typing import Annotated, Any, get_type_hints

import msgspec
import numpy as np

from inferd.plugins.ethosu.compiler import external
from inferd.plugins.ethosu.compiler.cache import Cache, key_of
from inferd.plugins.ethosu.compiler.vela import UNFINISHED, WrongBuild
from inferd.sdk.kinds import Files, Jit
from inferd.sdk.npu import Call, Compilation, VelaSettings
from inferd.sdk.plugin import (
    Context,
    InvalidInput,
    Plugin,
    Request,
    Response,
    decode,
    plugin_interface_impl,
)

_REFUSAL = "refusal.txt"  # what the cache keeps of a build that the check has refused


@plugin_interface_impl(name="npu-codegen", version=1, api="1.0")
class NpuCodegen(Plugin):
    """Compiles for Ethos-U.

    Each call is a function, whose annotations are the schema of its arguments.

    A keyword-only `bulk` gets the model or the array that travels beside them, and `caller` the
    client's pid, which is 0 if it is in a namespace that we cannot see.
    """

    stateless = True

    @dataclass
    class Options:
        cache_size: Annotated[int, msgspec.Meta(ge=0)] = 64 * 2**20  # bytes in `cache_dir`

    def load(self, context: Context) -> None:
        self._vela = context.find(Jit, "vela")
        self._versions = {**self._vela.init(), "inferd": version("inferd")}  # for its pitfalls
        for name in ("ai-edge-litert", "tflite-runtime"):  # for the verdict of the check
            self._versions[name] = " ".join(each.version for each in distributions(name=name))
        folder = context.cache_dir
        self._cache = folder and Cache(folder / "npu-codegen", context.options.cache_size)
        self._calls: dict[int, Callable[..., object]] = {
            Call.COMPILE: self._compile,
            Call.GET_API_VERSION: external.get_api_version,
            Call.ENCODE_WEIGHTS: external.encode_weights,
            Call.ENCODE_BIAS: external.encode_bias,
            Call.FIND_BLOCK_CONFIGS: external.find_block_configs,
            Call.GENERATE_COMMAND_STREAM: external.generate_command_stream,
            Call.CREATE_DRIVER_PAYLOAD: external.create_driver_payload,
        }

    def sync_process(self, request: Request) -> Response:
        match self._calls.get(request.operation), decode(request.msg):
            case function, (bytes(packed), bulk) if function is not None:
                result = _apply(function, packed, bulk=bulk, caller=request.session.pid)
                return Response(request.encode(result))
        raise InvalidInput("this is no call of the codegen engine; its client is inferd.sdk.npu")

    def _compile(
        self, accelerator: str, table: dict[str, Any], deadline: float, *, bulk: Any, caller: int
    ) -> tuple[Files, bool]:
        if not isinstance(bulk, bytes):
            raise InvalidInput(f"a model is given as bytes, not as {type(bulk).__name__}")
        settings = {**msgspec.to_builtins(VelaSettings.of(table)), "accelerator": accelerator}
        key = key_of(bulk, self._versions, settings)
        files = stored = self._cache.get(key) if self._cache else None
        if files is None:
            limits = {"deadline": deadline, "caller": caller}
            try:
                files = self._vela.compile({"model.tflite": bulk}, settings | limits)
                final = not Compilation(files).report.check.startswith(UNFINISHED)
            except WrongBuild as error:
                files, final = {_REFUSAL: str(error).encode()}, True
            if self._cache and final:
                self._cache.put(key, files)
        if _REFUSAL in files:
            raise InvalidInput(files[_REFUSAL].decode())
        return files, stored is not None


def _apply(function: Callable[..., object], packed: bytes, **extras: object) -> object:
    names, decoder, keywords = _schema(function)
    try:
        arguments = decoder.decode(packed)
    except msgspec.DecodeError as error:
        problem, _, where = str(error).partition(" - at `$[")
        index, _, path = where.rstrip("`").partition("]")
        raise InvalidInput(f"{names[int(index)]}{path}: {problem}" if index else problem) from None
    return function(*arguments, **{name: extras[name] for name in keywords})


@cache
def _schema(
    function: Callable[..., object],
) -> tuple[list[str], msgspec.msgpack.Decoder[Any], list[str]]:
    hints = get_type_hints(function, include_extras=True)
    keywords = inspect.getfullargspec(function).kwonlyargs
    names = [name for name in hints if name not in (*keywords, "return")]
    kind = tuple[*(hints[name] for name in names)]  # type: ignore[misc,valid-type]
    return names, msgspec.msgpack.Decoder(kind, dec_hook=_real), keywords


def _real(_: type, value: object) -> object:
    match value:
        case int() | float():
            return value
        case ["float32" | "float64" as dtype, float(number)]:
            return np.dtype(dtype).type(number)
    raise TypeError(f"Expected a number, got `{type(value).__name__}`")
