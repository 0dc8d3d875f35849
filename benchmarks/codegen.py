"""Compiling in the warm codegen worker, against running the `vela` command."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inferd.sdk import Client, Service
from inferd.sdk.npu import Codegen
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns

ACCELERATOR = "ethos-u65-256"


def measure(settings: Settings) -> Iterator[Figure]:
    model = settings.model
    if model is None:
        skip("the codegen figures", "give --model or --data")
        return
    if importlib.util.find_spec("ethosu") is None:
        skip("the codegen figures", "run: pip install 'inferd[npu]'")
        return
    data = model.read_bytes()
    with (
        tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder,
        Service(config={"cache_dir": f"{folder}/cache"}) as service,
        Client(service.dir) as client,
        Codegen(client) as codegen,
    ):
        command = [sys.executable, "-P", "-m", "ethosu.vela", f"--accelerator-config={ACCELERATOR}"]
        command += [f"--output-dir={folder}", str(model.absolute())]

        def compile_model(cached: bool) -> None:
            if not cached:
                for entry in Path(folder).glob("cache/*/*"):
                    entry.unlink()
            if codegen.compile(data, ACCELERATOR).cached != cached:
                raise RuntimeError("the cache was not in the state that is to be measured")

        calls = {
            "vela": lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
            "first": lambda: compile_model(cached=False),
            "cached": lambda: compile_model(cached=True),
        }
        times = take_turns(calls, settings.count(5), 3)
    vela = ("the vela command", times["vela"])
    yield times["first"].figure(f"{model.stem}, first compile, warm worker", vela)
    yield times["cached"].figure(f"{model.stem}, cached compile", vela)
