"""One call of a C plugin's hook, and the functions that the plugin calls back.

C holds bare addresses, so a `Call` keeps everything behind them alive until the answer. ctypes lets
go of the GIL while a hook runs and takes it for a callback, which may come from any thread.
"""

import sys
from ctypes import addressof, c_char
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.allocator import Allocator
from inferd.ipc.block import Block, Span
from inferd.ipc.codec import MAX_RANK
from inferd.ipc.datainfo import Data, DataInfo
from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded, PluginError, RetCode
from inferd.runtime.loader.native import abi
from inferd.runtime.shared.log import log
from inferd.sdk.plugin import Callback, Request, Response

_ERRORS = {int(kind.code): kind for kind in (InvalidInput, LimitExceeded)}

_open: dict[int, "Call"] = {}  # by the address of the response


class _Private(Allocator):
    """Allocates for the hooks that have no pool. It encodes only its own, private arrays."""

    def _block(self, length: int) -> Block:
        return Block.private(length)


_PRIVATE = _Private()


class Call:
    """One call of a hook, which stays open until `finish` or `answer` ends it."""

    __slots__ = (
        "_allocator",
        "_buffers",
        "_kept",
        "_tensors",
        "address",
        "callback",
        "request",
        "response",
    )

    def __init__(self, allocator: Allocator = _PRIVATE) -> None:
        self.request = abi.Request()
        self.response = abi.Response(host=addressof(_HOST))
        self.address = addressof(self.response)
        self.callback: Callback | None = None
        self._allocator = allocator
        self._buffers: list[DataInfo] = []  # the last is the result; C may still read the others
        self._tensors: list[NDArray[Any]] = []
        self._kept: object = None
        _open[self.address] = self

    def lend(self, session: abi.Session, data: DataInfo) -> int:
        """Fill in the request, and return its address."""
        spans = self._kept = data.spans()
        request = self.request
        request.session = addressof(session)
        msg = request.msg
        msg.data, msg.length = address_of(spans[0]), spans[0][2]
        if len(spans) > 1:
            referred = [abi.Data(address_of(span), span[2]) for span in spans[1:]]
            parts = (abi.Data * len(referred))(*referred)
            msg.parts, msg.part_count = addressof(parts), len(parts)
            self._kept = spans, parts
        return addressof(request)

    @property
    def cancelled(self) -> bool:
        return isinstance(self._allocator, Request) and self._allocator.cancelled

    def alloc(self, length: int) -> None:
        if length > sys.maxsize:  # a valid size_t, which the allocator would call a wrong argument
            raise MemoryError
        buffer = self._allocator.alloc(length)
        self._buffers.append(buffer)
        self.response.data, self.response.length = address_of(buffer.spans()[0]), length

    def add_tensor(self, form: abi.Tensor) -> abi.Data:
        if form.dtype not in abi.DTYPES or not 0 <= form.rank <= MAX_RANK:
            raise PluginError(f"a tensor cannot have dtype {form.dtype} and rank {form.rank}")
        dtype = np.dtype(abi.DTYPES[form.dtype])
        if dtype.kind in "SU":
            dtype = np.dtype((dtype, form.item_size // (4 if dtype.kind == "U" else 1)))
        tensor = self._allocator.empty(form.shape[: form.rank], dtype)
        self._tensors.append(tensor)
        return abi.Data(tensor.ctypes.data, tensor.nbytes)

    def finish(self, code: int) -> Data:
        """Return the result, or raise the error that `code` stands for."""
        del _open[self.address]
        buffers = self._buffers
        try:
            if code:
                text = self.response.error.decode(errors="backslashreplace")
                kind = _ERRORS.get(code, PluginError)
                raise kind(text or f"the plugin failed with code {code}", code)
            return self._result()
        finally:
            while buffers:
                buffers.pop().free()

    def answer(self, code: int) -> None:
        callback = self.callback
        assert callback is not None
        try:
            result = self.finish(code)
        except Exception as error:
            callback(error)
        else:
            callback(Response(result))

    def _result(self) -> Data:
        length = self.response.length
        if self._tensors:
            if self._buffers:
                raise PluginError("the plugin answered with both a buffer and added tensors")
            return self._allocator.encode(*self._tensors)
        if not self._buffers and not length:
            return b""
        span = self._buffers[-1].spans()[0] if self._buffers else None
        if span is None or length > span[2] or self.response.data != address_of(span):
            raise PluginError(f"the plugin's {length} bytes are not from aie_response_alloc")
        return DataInfo(((span[0], 0, length),))


def address_of(span: Span) -> int:
    block, start, _ = span
    if block.segment is not None:
        return block.address + start
    if block.memory.readonly or not block.memory:  # `array` aligns what came inside a message
        return int(block.array().ctypes.data) + start
    return addressof(c_char.from_buffer(block.memory)) + start


def _report(address: int, error: Exception) -> int:
    """An exception cannot pass through C, so it becomes a code and the response's text."""
    if address not in _open:
        log.error("the plugin used a response that it had sent")
        return RetCode.OWNERSHIP_ERROR
    if isinstance(error, MemoryError | OverflowError):
        error = LimitExceeded("the plugin's result is larger than the worker's memory")
    _open[address].response.error = str(error).encode(errors="replace")[: abi.ERROR_SIZE - 1]
    return error.code if isinstance(error, InferdError) else PluginError.code


def _alloc(address: int, length: int) -> int:
    try:
        _open[address].alloc(length)
    except Exception as error:
        return _report(address, error)
    return 0


def _add_tensor(dst: Any, address: int, form: Any) -> int:
    try:
        dst[0] = _open[address].add_tensor(form[0])
    except Exception as error:
        return _report(address, error)
    return 0


def _cancelled(address: int) -> bool:
    """Nobody waits for a response that has been sent."""
    call = _open.get(address)
    return call is None or call.cancelled


def send(address: int, code: int) -> None:
    call = _open.get(address)
    if call is None or call.callback is None:
        log.error("aie_response_send is for a request that async_process took, and only once")
    else:
        call.answer(code)


_HOST = abi.Host(
    abi.Alloc(_alloc), abi.AddTensor(_add_tensor), abi.Send(send), abi.Cancelled(_cancelled)
)
