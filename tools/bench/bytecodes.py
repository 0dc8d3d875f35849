"""Counting the bytecodes that a thread runs, in a caller and in a worker."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from inferd.plugins.model.plugin import ModelPlugin
from inferd.sdk.plugin import DataInfo, PluginSession, encode


class Counter:
    count = 0

    def trace(self, frame: FrameType, event: str, argument: object) -> Any:
        frame.f_trace_opcodes = True
        self.count += event == "opcode"
        return self.trace

    def run(self, call: Callable[..., object], *arguments: object) -> None:
        sys._getframe().f_trace_opcodes = True  # Python 3.12 counts nothing without this
        sys.settrace(self.trace)
        call(*arguments)
        sys.settrace(None)


class Counting(ModelPlugin):
    """Counts all that its worker runs from `set_option` to `get_option`."""

    def set_option(self, session: PluginSession, option: int | str, data: DataInfo) -> None:
        self._counter = Counter()
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            frame.f_trace, frame.f_trace_opcodes, frame = self._counter.trace, True, frame.f_back
        sys.settrace(self._counter.trace)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        sys.settrace(None)
        return encode(self._counter.count)
