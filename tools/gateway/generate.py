"""Requests and responses of Triton's extension `generate`, which is text in and text out."""

import codecs
from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from inferd.sdk import InvalidInput, PluginError, Session
from inferd.tools.gateway.protocol import MAX_JSON

MAX_PARAMETERS = 256

_Parameter = bool | int | float | str
_FEW = Meta(max_length=MAX_PARAMETERS)


class _Request(msgspec.Struct):
    text_input: str
    id: str | None = None
    parameters: Annotated[dict[str, _Parameter], _FEW] | None = None


# Triton makes tensors or parameters of a request's other properties.
_Others = Annotated[dict[str, _Parameter | Annotated[list[_Parameter], _FEW]], _FEW]


class Generation:
    """One request. The plugin gets its text, and then a map if it has any parameters."""

    def __init__(self, body: bytearray) -> None:
        if len(body) > MAX_JSON:
            raise InvalidInput(f"a generate request holds at most {MAX_JSON} bytes")
        try:
            fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
            request = msgspec.convert(fields, _Request)
            others = {key: v for key, v in fields.items() if key not in _Request.__struct_fields__}
            parameters = msgspec.convert(others, _Others)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise InvalidInput(f"the body is not a generate request: {error}") from None
        if twice := sorted(parameters.keys() & (request.parameters or {})):
            raise InvalidInput(f"the parameters {twice} are given twice")
        parameters |= request.parameters or {}
        self._values = [request.text_input, parameters] if parameters else [request.text_input]
        self._head = {} if request.id is None else {"id": request.id}

    async def texts(self, session: Session) -> AsyncGenerator[str, None]:
        """Run it. Closing the iterator cancels."""
        self._session = session
        async with session.stream_async(*self._values) as chunks:
            async for text in chunks:
                if not isinstance(text, str):
                    kind = type(text).__name__
                    raise PluginError(f"engine {session.engine!r} gave {kind}, not text")
                yield text

    def response(self, text: str) -> bytes:
        """The session has the version only once it has been answered, if there was a reload."""
        model = {
            "model_name": self._session.engine,
            "model_version": str(self._session.info.version),
        }
        return msgspec.json.encode({**self._head, **model, "text_output": text})


def event(line: bytes) -> bytes:
    """A server-sent event with one line of JSON."""
    return b"data: " + line + b"\n\n"
