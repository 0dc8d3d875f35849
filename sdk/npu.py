"""The typed client of the engine `npu-codegen`, which compiles for Arm Ethos-U NPUs."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Self

import msgspec

from inferd.ipc.codec import decode
from inferd.sdk._npu_models import (
    ACCELERATORS,
    Compilation,
    CpuOperator,
    Report,
    Table,
    VelaSettings,
    check_accelerator,
)
from inferd.sdk.client import Client

__all__ = [
    "ACCELERATORS",
    "Call",
    "Codegen",
    "Compilation",
    "CpuOperator",
    "Report",
    "Table",
    "VelaSettings",
    "check_accelerator",
]


class Call(IntEnum):
    """The `operation` of a request to the engine."""

    COMPILE = 1


class Codegen:
    """A session with the codegen worker. `timeout` is the deadline of each call, in seconds."""

    def __init__(self, client: Client, *, engine: str = "npu-codegen", timeout: float = 600.0):
        self.timeout = timeout
        self.session = client.prepare(engine, channel="lane", poll=False)

    def compile(
        self,
        model: bytes,
        accelerator: str,
        settings: Mapping[str, Any] | VelaSettings | None = None,
    ) -> Compilation:
        """Compile the bytes of a TFLite model. Raises `InvalidInput` with what is wrong."""
        table = msgspec.to_builtins(VelaSettings.of(settings or {}))
        return Compilation(*self._call(Call.COMPILE, model, check_accelerator(accelerator), table))

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, call: Call, *values: object) -> tuple[Any, ...]:
        with (
            self.session.client.encode(*values) as data,
            self.session.process(data, self.timeout, operation=call) as result,
        ):
            return decode(result)
