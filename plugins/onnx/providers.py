"""ONNX Runtime's providers: those that are built into it, and those that come as plugins.

A plugin is a library that is registered once for the process, and then offers devices. Some take
the name under which they are registered, so that name is the provider's.
"""

import importlib
import pkgutil
import threading
from typing import Any

from inferd.plugins.runtimes import one_line, spelled
from inferd.sdk.kinds import LoadFailed, Target

_PACKAGES = ("onnxruntime_ep_", "onnxruntime_qnn")  # what the names of plugins' packages start with
_DEVICES = ("npu", "gpu", "cpu")  # the preferred one first

_lock = threading.Lock()
_registered: set[str] = set()


def add(ort: Any, options: Any, target: Target) -> None:
    """Add the engine's providers to `options`, in their order. The CPU's is always there."""
    for name in target.providers:
        settings = spelled(target.provider_options.get(name, {}))
        try:
            if is_plugin(ort, name):
                _register(ort, name, target)
                options.add_provider_for_devices([_device(ort, name, target)], settings)
            elif name != "CPUExecutionProvider":
                options.add_provider(name, settings)
        except LoadFailed:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise LoadFailed(f"the provider {name!r} did not start: {one_line(error)}") from None


def is_plugin(ort: Any, name: str) -> bool:
    return name in _registered or name not in ort.get_available_providers()


def _register(ort: Any, name: str, target: Target) -> None:
    with _lock:
        if name in _registered:
            return
        if not (library := target.provider_library or _packaged(name)):
            raise LoadFailed(
                f"this ONNX Runtime has no provider {name!r}, but {ort.get_available_providers()}. "
                "If it is a plugin, install its package or set `provider_library`"
            )
        ort.register_execution_provider_library(name, str(library))
        _registered.add(name)


def _packaged(name: str) -> str | None:
    """The library of the installed package that has this provider."""
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PACKAGES):
            package = importlib.import_module(module.name)
            if name in package.get_ep_names():
                return str(package.get_library_path())
    return None


def _device(ort: Any, name: str, target: Target) -> Any:
    offered = [each for each in ort.get_ep_devices() if each.ep_name == name]
    kinds = [each.device.type.name.lower() for each in offered]
    for kind in [target.provider_device.lower()] if target.provider_device else _DEVICES:
        if kind in kinds:
            return offered[kinds.index(kind)]
    raise LoadFailed(
        f"the provider {name!r} finds no {target.provider_device or 'device'} that it can use on "
        f"this machine{f', but {kinds}, of which `provider_device` names one' if kinds else ''}"
    )
