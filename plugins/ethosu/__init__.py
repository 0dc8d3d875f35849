"""Running compiled models on Ethos-U devices."""

from inferd.plugins.ethosu.devices import Emulated, Hardware
from inferd.plugins.ethosu.kernel import EthosU
from inferd.plugins.ethosu.variables import Variable

__all__ = ["Emulated", "EthosU", "Hardware", "Variable"]
