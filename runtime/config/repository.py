"""Finding the models that a command line or `model_path` names.

A repository, as Triton and OpenVINO have it, keeps each model as NAME/VERSION/FILE.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from inferd.ipc.errors import ConfigError
from inferd.runtime.config.declarations import installed

Found = list[tuple[str, Path]]  # each model with the name of its engine


def model_files(paths: Sequence[str]) -> Found:
    """A model that is missing gets its engine too, unless there is nothing else to serve."""
    if paths and not any(Path(each).exists() for each in paths):
        raise ConfigError(f"{paths[0]}: no such model file or folder")
    found: Found = []
    for path in map(Path, paths):
        models = models_of_folder(path) if path.is_dir() else [(path.stem, path)]
        if not models:
            kinds = " or ".join(installed().formats)
            raise ConfigError(f"{path} holds no {kinds} file, and none as NAME/VERSION/FILE")
        found += models
    return found


def earlier(paths: Sequence[str], engine: str, model: str | None) -> str | None:
    """Give the version before this model, if it is the engine's in a repository among `paths`.

    A table may name any file there, and the numbered folder beside it may hold quite another model.
    """
    for version in Path(model).parents[:2] if model and model not in paths else ():
        is_its_own = version.name.isdecimal() and _name(version.parent) == engine
        if is_its_own and {*map(str, version.parents[:2])} & {*paths}:
            with suppress(OSError):
                for each in _versions(version.parent):
                    if int(each.name) < int(version.name) and (files := _in_version(each)):
                        return str(files[0])
    return None


def models_of_folder(path: Path) -> Found:
    """List the models that lie in a folder, and those that it keeps as a repository."""
    found = [(each.stem, each) for each in _models_in(path)]
    for folder in filter(Path.is_dir, _visible(path)):
        found += _latest(folder)
    found = found or _latest(path)
    if all(not model.exists() and _has_other_format(model.parent) for _, model in found):
        return []
    return found


def _latest(folder: Path) -> Found:
    """Give the highest version, even if its model has yet to arrive.

    Its engine then stays, and fails to load it, so no older version stands in for it unnoticed.
    """
    versions = _versions(folder)
    for version in versions:
        if files := _in_version(version):
            return [(_name(folder), versions[0] / each.relative_to(version)) for each in files]
    return []


def _name(folder: Path) -> str:
    return Path(os.path.normpath(folder)).name


def _versions(folder: Path) -> list[Path]:
    """List those that are not empty, the highest first."""
    inside = _visible(folder) if os.access(folder, os.R_OK | os.X_OK) else []  # as lost+found
    found = [each for each in inside if each.name.isdecimal() and each.is_dir() and _visible(each)]
    return sorted(found, key=lambda each: -int(each.name))


def _in_version(version: Path) -> list[Path]:
    files = _models_in(version)
    return [each for each in files if each.stem == "model"] or files


def _has_other_format(version: Path) -> bool:
    return version.is_dir() and any(each.stem == "model" for each in _visible(version))


def _models_in(folder: Path) -> list[Path]:
    """Triton keeps a model of several files in a folder that is named as the model would be."""
    found = [each for each in _visible(folder) if each.suffix.lower() in installed().formats]
    return [each / each.name if (each / each.name).is_file() else each for each in found]


def _visible(folder: Path) -> list[Path]:
    """Names with a leading dot are not models: macOS leaves "._kws.tflite" beside a copy."""
    return [each for each in sorted(folder.iterdir()) if not each.name.startswith(".")]
