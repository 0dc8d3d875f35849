"""Triton with its own client, over HTTP or gRPC, with tensors in the message or in shared memory.

Models run in the Python backend. It is the only one in the wheel, and the one that gives each model
a process of its own.
"""

import importlib
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import models
import numpy as np
from models import Run, Tensors
from player import Place, play
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

# As long as mosec waits by default. A full batch runs at once, and without a delay few are full.
BATCHING = "dynamic_batching { max_queue_delay_microseconds: 10000 }"
MODEL = """
from pathlib import Path
import models
import triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, arguments):
        self.run = models.load(Path({file!r}))

    def execute(self, requests):
        inputs = [
            [triton.get_input_tensor_by_name(request, name).as_numpy() for name in {taken}]
            for request in requests
        ]
        return [
            triton.InferenceResponse(list(map(triton.Tensor, {given}, outputs)))
            for outputs in models.run_together(self.run, inputs)
        ]
"""


def _named(file: Path) -> list[dict[str, np.ndarray]]:
    """An example of each input, and of each output."""
    sides = zip(("input", "output"), models.cases(file)[0], strict=True)
    return [{f"{side}{at}": each for at, each in enumerate(tensors)} for side, tensors in sides]


def _write_model(folder: Path, file: Path, batch: int) -> None:
    taken, given = _named(file)
    lines = ['backend: "python"', "instance_group [{ kind: KIND_CPU }]"]
    lines += [f"max_batch_size: {batch}", BATCHING] if batch > 1 else []
    for side, tensors in (("input", taken), ("output", given)):
        for name, each in tensors.items():
            dtype, dims = np_to_triton_dtype(each.dtype), list(each.shape[batch > 1 :])
            lines.append(f'{side} [{{ name: "{name}", data_type: TYPE_{dtype}, dims: {dims} }}]')
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text("\n".join(lines))
    code = MODEL.format(file=str(file), taken=list(taken), given=list(given))
    (folder / "1/model.py").write_text(code)
    (folder / "1/models.py").symlink_to(models.__file__)


def serve(place: Place) -> None:
    repository = place.folder / "models"
    for file in place.files:
        _write_model(repository / file.stem, file, place.batch)
    home = Path(sysconfig.get_path("purelib"), "pytriton/tritonserver")
    stub = home / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        shutil.copy(
            home / "python_backend_stubs" / sysconfig.get_python_version() / stub.name, stub
        )
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    protocol = place.variant.split()[0]
    arguments = [
        f"--model-repository={repository}",
        f"--backend-directory={home / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={place.folder.name}",
        f"--{protocol}-address=127.0.0.1",
        f"--{protocol}-port={place.port}",
        f"--allow-{'grpc' if protocol == 'http' else 'http'}=false",
        "--allow-metrics=false",
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",  # only a GPU needs it
    ]
    os.execv(home / "bin/tritonserver", ["tritonserver", *arguments])


@contextmanager
def connect(place: Place, file: Path) -> Iterator[Run]:
    protocol, *shared = place.variant.split()
    library = importlib.import_module(f"tritonclient.{protocol}")
    model, (taken, given) = file.stem, _named(file)
    with ExitStack() as stack:
        client = library.InferenceServerClient(f"127.0.0.1:{place.port}")
        stack.enter_context(closing(client))
        if not client.is_model_ready(model):
            raise ConnectionError(f"{model} is not ready")
        slots = [
            library.InferInput(name, list(each.shape), np_to_triton_dtype(each.dtype))
            for name, each in taken.items()
        ]

        def share(slot: Any, like: np.ndarray) -> Callable[[np.ndarray], None]:
            name = f"{place.folder.name}-{place.seat}-{model}-{slot.name()}"
            region = shared_memory.create_shared_memory_region(name, f"/{name}", like.nbytes)
            stack.callback(shared_memory.destroy_shared_memory_region, region)
            client.register_system_shared_memory(name, f"/{name}", like.nbytes)
            slot.set_shared_memory(name, like.nbytes)
            memory = shared_memory.get_contents_as_numpy(region, like.dtype, like.shape)
            return partial(np.copyto, memory)

        if shared:
            setters = [*map(share, slots, taken.values())]
        else:
            setters = [slot.set_data_from_numpy for slot in slots]

        def call(inputs: Tensors) -> Tensors:
            for put, value in zip(setters, inputs, strict=True):
                put(value)
            result = client.infer(model, slots)
            return [result.as_numpy(name) for name in given]

        yield call


if __name__ == "__main__":
    play(serve, connect, (OSError, HTTPException, InferenceServerException))
