"""Running compiled models on Ethos-U devices."""

from inferd.plugins.ethosu.device.devices import Emulated, Hardware
from inferd.plugins.ethosu.device.kernel import EthosU, EthosUBackend
from inferd.plugins.ethosu.device.variables import Variable

__all__ = ["Emulated", "EthosU", "EthosUBackend", "Hardware", "Variable"]
