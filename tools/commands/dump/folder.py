"""Finding the files of one dumped request."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from inferd.sdk import InvalidInput
from inferd.sdk.dump._format import FILE_NAME, StoredLayer, open_layer

_MOST_NAMED = 10


@dataclass(frozen=True)
class Run:
    """The layers of one request, in the order in which they ran."""

    folder: Path
    layers: list[StoredLayer]

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (each.record.kernels for each in self.layers))))

    def __str__(self) -> str:
        return f"{self.folder} ({', '.join(self.kernels) or 'unknown kernels'})"


def open_run(given: Path, operations: bool) -> Run:
    """The one request at or below `given`. `operations` are the steps inside layers."""
    found: dict[Path, list[Path]] = defaultdict(list)
    tables = False
    for folder, _, names in os.walk(given, onerror=_refuse):
        tables |= any(FILE_NAME.fullmatch(n.removesuffix(".csv")) for n in names)
        for name in filter(FILE_NAME.fullmatch, names):
            found[Path(folder)].append(Path(folder, name))
    if not found:
        hint = ', only statistics: dump with the `dump_data` "tensor"' if tables else ""
        raise InvalidInput(f"{given} holds no dumped tensors{hint}")
    if len(found) > 1:
        named = ", ".join(map(str, sorted(found)[-_MOST_NAMED:]))
        raise InvalidInput(
            f"{given} holds {len(found)} dumped requests. Name one, such as: {named}"
        )
    ((only, paths),) = found.items()
    layers = sorted(map(open_layer, paths), key=lambda each: (each.record.index, each.record.time))
    own = [each.record.index for each in layers if each.record.kernels]  # not Ascend's files
    if len(set(own)) < len(own):
        raise InvalidInput(
            f"{only} mixes the requests of processes that started to dump in the same second. Move "
            "the files of one to another folder: its PID is the last number but one in their names"
        )
    whole = [each for each in layers if not each.record.part_of]
    return Run(only, layers if operations else whole)


def _refuse(error: OSError) -> None:
    raise InvalidInput(f"cannot read {error.filename}: {error.strerror}")
