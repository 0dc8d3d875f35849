"""Compiling for Arm Ethos-U NPUs, and packaging the result. Vela is imported on first use."""

from inferd.plugins.codegen.cc import CCompiler
from inferd.plugins.codegen.engine import NpuCodegen
from inferd.plugins.codegen.libraries import SharedLibrary, StaticLibrary
from inferd.plugins.codegen.vela import Vela

__all__ = ["CCompiler", "NpuCodegen", "SharedLibrary", "StaticLibrary", "Vela"]
