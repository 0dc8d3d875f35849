"""Reads a command stream as the product that it is made for does."""

from inferd.plugins.ethosu.emulator.decoder import Decoder
from inferd.plugins.ethosu.emulator.operations import Operation
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.plugins.ethosu.emulator.registers import Command
from inferd.plugins.ethosu.emulator.u55 import U55
from inferd.plugins.ethosu.emulator.u85 import U85


def decode(payload: Payload) -> list[Operation]:
    """The operations up to STOP. Raises `InvalidInput`, with the offset of the command at fault."""
    return _decoder(payload).decode(payload.stream)


def named_commands(payload: Payload) -> list[Command]:
    return _decoder(payload).commands(payload.stream)


def _decoder(payload: Payload) -> Decoder:
    return (U85 if payload.accelerator.product == "u85" else U55)(payload.accelerator)
