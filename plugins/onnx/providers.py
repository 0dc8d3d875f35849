"""ONNX Runtime's providers: those that are built into it, and those that come as plugins.

A plugin is a library that is registered once for the process, and then offers devices. Some take
the name under which they are registered, so that name is the provider's.
"""

import importlib
import pkgutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inferd.plugins.runtimes import one_line, spelled
from inferd.sdk.kinds import LoadFailed, Target

_PACKAGES = ("onnxruntime_ep_", "onnxruntime_qnn")  # what the names of plugins' packages start with
_DEVICES = ("npu", "gpu", "cpu")  # the preferred one first

_TRT_CACHE, _TRT_PREFIX = "trt_engine_cache_enable", "trt_engine_cache_prefix"
_MIGRAPHX_CACHE = "migraphx_model_cache_dir"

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


def with_own_caches(target: Target, model: Iterable[bytes | memoryview]) -> Target:
    """Put the model's digest in the names of what its providers cache.

    TensorRT's and MIGraphX's providers know a model by its file's name and its tensors' names. So
    they would answer with the weights of another `model.onnx`, or with those from before a reload.
    """
    options = {name: dict(each) for name, each in target.provider_options.items()}
    if not any(each.get(_TRT_CACHE) or each.get(_MIGRAPHX_CACHE) for each in options.values()):
        return target
    import hashlib  # which would keep OpenSSL in every other worker

    total = hashlib.sha256()
    for chunk in model:
        total.update(chunk)
    for each in options.values():
        if each.get(_TRT_CACHE):  # its folder stays, since calibration tables lie there too
            each[_TRT_PREFIX] = f"{each.get(_TRT_PREFIX, '')}{total.hexdigest()}"
        if each.get(_MIGRAPHX_CACHE):
            each[_MIGRAPHX_CACHE] = folder = Path(str(each[_MIGRAPHX_CACHE]), total.hexdigest())
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise LoadFailed(f"{_MIGRAPHX_CACHE}: {error}") from None
    return target.changed(provider_options=options)


def is_plugin(ort: Any, name: str) -> bool:
    return name in _registered or name not in ort.get_available_providers()


def _register(ort: Any, name: str, target: Target) -> None:
    with _lock:
        if name in _registered:
            return
        if not (library := _packaged(name) or target.provider_library):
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
