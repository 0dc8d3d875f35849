"""Triton's Python backend, with the input in a registered region of shared memory."""

import importlib
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import sleep

import numpy as np
from player import LARGEST, Call, Place, Prepare, play
from tritonclient.utils import InferenceServerException, shared_memory

CONFIG = """
backend: "python"
input [{ name: "frame", data_type: TYPE_UINT8, dims: [-1] }]
output [{ name: "first", data_type: TYPE_UINT8, dims: [1] }]
instance_group [{ kind: KIND_CPU }]
"""
MODEL = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        frames = (request.inputs()[0].as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("first", frame[:1])]) for frame in frames]
"""


def serve(place: Place) -> None:
    model = place.folder / "models/probe"
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(CONFIG)
    (model / "1/model.py").write_text(MODEL)
    home = Path(sysconfig.get_path("purelib"), "pytriton/tritonserver")
    stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", home / "backends/python")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    other = "grpc" if place.variant == "http" else "http"
    arguments = [
        f"--model-repository={model.parent}",
        f"--backend-directory={home / 'backends'}",
        f"--{place.variant}-address=127.0.0.1",
        f"--{place.variant}-port={place.port}",
        f"--allow-{other}=false",
        "--allow-metrics=false",
    ]
    os.execv(home / "bin/tritonserver", ["tritonserver", *arguments])


@contextmanager
def connect(place: Place) -> Iterator[Prepare]:
    library = importlib.import_module(f"tritonclient.{place.variant}")
    client = library.InferenceServerClient(f"127.0.0.1:{place.port}")
    while True:
        with suppress(OSError, InferenceServerException):
            if client.is_model_ready("probe"):
                break
        sleep(0.05)
    name = f"inferd-peers-{os.getpid()}"
    region = shared_memory.create_shared_memory_region(name, f"/{name}", LARGEST)

    def prepare(frame: bytes, copied: bool) -> Call:
        memory = shared_memory.get_contents_as_numpy(region, np.uint8, [len(frame)])
        memory[:] = pixels = np.frombuffer(frame, np.uint8)
        inputs = [library.InferInput("frame", [len(frame)], "UINT8")]
        inputs[0].set_shared_memory(name, len(frame))

        def call() -> int:
            if copied:
                memory[:] = pixels
            return int(client.infer("probe", inputs).as_numpy("first")[0])

        return call

    try:
        client.register_system_shared_memory(name, f"/{name}", LARGEST)
        yield prepare
        client.unregister_system_shared_memory(name)
    finally:
        shared_memory.destroy_shared_memory_region(region)


if __name__ == "__main__":
    play(serve, connect)
