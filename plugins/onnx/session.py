"""Opening a session of ONNX Runtime, with the engine's providers and options."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from inferd.plugins.formats.files import contents
from inferd.plugins.onnx import providers, reader
from inferd.plugins.runtimes import one_line, spelled
from inferd.sdk.extras import require
from inferd.sdk.kinds import LoadFailed, Target

CPU = "CPUExecutionProvider"


def library() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return require("onnxruntime", "onnx")


def options_for(target: Target, model: Path) -> Any:
    options = library().SessionOptions()
    settings = {
        "intra_op_num_threads": target.threads,  # a stated number keeps threads unpinned
        "inter_op_num_threads": 1,
        "log_severity_level": 4,  # errors reach the caller instead
        "session.intra_op.allow_spinning": False,
        "session.model_external_initializers_file_folder_path": str(model.parent),
        "enable_mem_pattern": False,  # a second run would ask for all the memory again, in a block
        "session.use_env_allocators": _fits_exact_arena(target, model) and _make_exact_arena(),
        # Weights in the arena would keep it from shrinking.
        "session.use_device_allocator_for_initializers": True,
        **target.session_options,
    }
    for name, value in settings.items():
        if "." not in name:
            _set(options, name, value)
            continue
        try:
            options.add_session_config_entry(
                name, str(int(value) if type(value) is bool else value)
            )
        except RuntimeError as error:
            raise LoadFailed(f"session_options: {error}") from None
    return options


def open_session(model: bytes | Path, options: Any, target: Target) -> Any:
    """ONNX Runtime would run on the CPU, with a warning, in place of a provider that fails."""
    ort, names = library(), list(target.providers or [CPU])
    chosen = [names, [spelled(target.provider_options.get(name, {})) for name in names]]
    if any(providers.is_plugin(ort, name) for name in names):
        providers.add(ort, options, target)
        chosen = []  # which would replace those of `options`
    elif target.provider_library or target.provider_device:
        settings = "`provider_library` and `provider_device`"
        raise LoadFailed(f"{settings} are for a plugin that `providers` names")
    try:
        session = ort.InferenceSession(model, options, *chosen, enable_fallback=0)
    except Exception as error:  # its errors have no common base
        raise LoadFailed(f"ONNX Runtime says: {one_line(error)}") from None
    session.disable_fallback()
    if missing := [name for name in names if name not in session.get_providers()]:
        raise LoadFailed(f"the provider {missing[0]!r} did not start; the service's log says why")
    return session


def _fits_exact_arena(target: Target, model: Path) -> bool:
    """With inputs of changing size, that arena would fill with pieces too small for the next."""
    if model.suffix.lower() == ".ort" or "enable_cpu_mem_arena" in target.session_options:
        return False
    with suppress(LoadFailed), reader.reading():
        return set(target.providers) <= {CPU} and reader.has_fixed_inputs(contents(model))
    return False


@cache
def _make_exact_arena() -> bool:
    """Make the process one arena that grows by what is asked, where a session's own doubles."""
    ort = library()
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))
    return True


def _set(options: Any, name: str, value: object) -> None:
    known = [key for key, each in vars(type(options)).items() if isinstance(each, property)]
    if name not in known:
        raise LoadFailed(
            f"session_options: there is no {name!r}; the choices are {', '.join(sorted(known))}, "
            "and configuration keys, which have a dot"
        )
    current = getattr(options, name)
    choices = getattr(type(current), "__members__", {})
    given = choices.get(value) if choices else value
    if type(given) is not type(current):
        wanted = f"one of {', '.join(choices)}" if choices else f"of type {type(current).__name__}"
        raise LoadFailed(f"session_options: {name} must be {wanted}, not {value!r}")
    try:
        setattr(options, name, given)
    except TypeError:
        raise LoadFailed(f"session_options: {value!r} is out of range for {name}") from None
