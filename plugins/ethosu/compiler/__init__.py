"""Compiling for Arm Ethos-U NPUs, and packaging the result. Vela is imported on first use."""

from inferd.plugins.ethosu.compiler.cc import CCompiler
from inferd.plugins.ethosu.compiler.engine import NpuCodegen
from inferd.plugins.ethosu.compiler.libraries import SharedLibrary, StaticLibrary
from inferd.plugins.ethosu.compiler.vela import Vela

__all__ = ["CCompiler", "NpuCodegen", "SharedLibrary", "StaticLibrary", "Vela"]
