"""The device that every machine has."""

from inferd.sdk.kinds import Device, register_device


@register_device(name="cpu", api="1.0")
class Cpu(Device):
    """The processor that the service runs on."""
