"""The calls of the engine `npu-codegen`."""

import time
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from inferd.ipc.arguments import expect, seconds
from inferd.ipc.codec import decode
from inferd.ipc.errors import InvalidInput
from inferd.sdk._channels import on_best_channel
from inferd.sdk.client import Client
from inferd.sdk.npu._models import Compilation, VelaSettings, check_accelerator
from inferd.sdk.npu._operations import (
    ByteAlignmentError,
    ByteSizeError,
    NpuAccelerator,
    NpuBlockOperation,
    NpuBlockTraversal,
    NpuOperation,
    NpuShape3D,
)


class Call(IntEnum):
    """A member is the `operation` of a request to the engine."""

    COMPILE = 1
    GET_API_VERSION = 2
    ENCODE_WEIGHTS = 3
    ENCODE_BIAS = 4
    FIND_BLOCK_CONFIGS = 5
    GENERATE_COMMAND_STREAM = 6
    CREATE_DRIVER_PAYLOAD = 7


_ERRORS = {error.__name__: error for error in (ByteAlignmentError, ByteSizeError)}


class Codegen:
    """Calls the codegen worker. `timeout` is the deadline of each call, in seconds."""

    def __init__(self, client: Client, *, engine: str = "npu-codegen", timeout: float = 600.0):
        expect("client", client, Client, "a Client")
        self.timeout = seconds(timeout)
        self.session = on_best_channel(partial(client.prepare, engine, poll=False))
        self._encoded: set[tuple[str, int, int]] = set()  # accelerator, length and block depth

    def compile(
        self,
        model: bytes,
        accelerator: str,
        settings: Mapping[str, Any] | VelaSettings | None = None,
    ) -> Compilation:
        """Compile the bytes of a TFLite or TOSA file. Raises `InvalidInput` with what is wrong."""
        expect("model", model, bytes | bytearray | memoryview, "the bytes of a file")
        deadline = time.monotonic() + self.timeout  # or Vela would keep others waiting after it
        name, checked = check_accelerator(accelerator), VelaSettings.of(settings or {})
        given = {"accelerator": name, "settings": checked, "timeout": deadline}
        return Compilation(*self._call(Call.COMPILE, model, **given))

    def npu_get_api_version(self) -> int:
        """Return the major version in the upper 16 bits, and the minor one in the lower."""
        return int(self._call(Call.GET_API_VERSION))

    def npu_encode_weights(
        self,
        accelerator: NpuAccelerator | str,
        weights_volume: ArrayLike,
        dilation_xy: tuple[int, int],
        ifm_bitdepth: int,
        ofm_block_depth: int,
        is_depthwise: bool,
        block_traversal: NpuBlockTraversal,
    ) -> bytes:
        """Compress one core's weights: integers from -255 to 255, in OHWI order.

        With two cores, each takes every other output channel and half of the block's depth.
        """
        weights = np.asarray(weights_volume)
        if weights.dtype.hasobject:
            raise InvalidInput("weights_volume must be an array of integers")
        encoded: bytes = self._call(
            Call.ENCODE_WEIGHTS,
            weights,
            accelerator=accelerator,
            dilation_xy=dilation_xy,
            ifm_bitdepth=ifm_bitdepth,
            ofm_block_depth=ofm_block_depth,
            is_depthwise=is_depthwise,
            block_traversal=block_traversal,
        )
        self._encoded.add((accelerator, len(encoded), ofm_block_depth))
        return encoded

    def npu_encode_bias(self, bias: int | np.integer[Any], scale: int, shift: int) -> bytes:
        """Return the 10 bytes that hold one output channel's bias, multiplier and shift."""
        return bytes(self._call(Call.ENCODE_BIAS, bias=bias, scale=scale, shift=shift))

    def npu_find_block_configs(
        self, npu_op: NpuBlockOperation, accelerator: NpuAccelerator | str
    ) -> list[NpuShape3D]:
        """List every `block_config` that fits. The operation needs no addresses or weights yet."""
        found = self._call(Call.FIND_BLOCK_CONFIGS, accelerator=accelerator, npu_op=npu_op)
        return [NpuShape3D(*each) for each in found]

    def npu_generate_register_command_stream(
        self, npu_op_list: Sequence[NpuOperation], accelerator: NpuAccelerator | str
    ) -> list[int]:
        """Return the command words, with the waits that the operations need.

        An operation without a `block_config` gets the largest that fits. For a convolution, its
        depth is the one that this object encoded the weights for.
        """
        encoded = [each[1:] for each in self._encoded.copy() if each[0] == accelerator]
        given = {"accelerator": accelerator, "npu_op_list": npu_op_list, "encoded": encoded}
        return list(self._call(Call.GENERATE_COMMAND_STREAM, **given))

    def npu_create_driver_payload(
        self, register_command_stream: Sequence[int], accelerator: NpuAccelerator | str
    ) -> bytes:
        """Put the driver's header before the words. Place the result on a multiple of 16."""
        given = {"accelerator": accelerator, "register_command_stream": register_command_stream}
        return bytes(self._call(Call.CREATE_DRIVER_PAYLOAD, **given))

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, call: Call, bulk: object = None, /, **arguments: object) -> Any:
        """A request holds the arguments as MessagePack, and beside them a model or an array."""
        packed = msgspec.msgpack.encode([_packed(*each) for each in arguments.items()])
        try:
            with (
                self.session.client.encode(packed, bulk) as data,
                self.session.process(data, self.timeout, operation=call) as result,
            ):
                return decode(result)[0]
        except InvalidInput as error:
            if error.origin in _ERRORS:
                raise _ERRORS[error.origin](str(error)) from None
            raise


def _packed(name: str, value: object) -> msgspec.Raw:
    try:
        return msgspec.Raw(msgspec.msgpack.encode(value, enc_hook=_plain))
    except OverflowError:
        raise InvalidInput(f"{name}: an integer needs more than 64 bits") from None
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, np.floating):  # Vela computes in the precision that it is given
        return (value.dtype.name, float(value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    kind = type(value)
    raise InvalidInput(
        f"expected the types of inferd.sdk.npu, not {kind.__module__}.{kind.__name__}"
    )
