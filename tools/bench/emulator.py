"""A model on the Ethos-U emulator, through the service, against LiteRT in the caller's process."""

import importlib.util
from collections.abc import Iterator

import numpy as np

from inferd.sdk import Client, LoadFailed, Service
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns


def measure(settings: Settings) -> Iterator[Figure]:
    model = settings.model
    if model is None:
        skip("the emulator figure", "give --model or --data")
        return
    if importlib.util.find_spec("ai_edge_litert") is None:
        skip("the emulator figure", "run: pip install 'inferd[tflite]'")
        return
    from ai_edge_litert.interpreter import Interpreter

    engine = {
        "model": model.absolute(),
        "device": "ethos-u-emulator",
        "accelerator": "ethos-u65-256",
    }
    with Service(config={"engines": {"npu": engine}}) as service, Client(service.dir) as client:
        try:
            session = client.prepare("npu", channel="lane")
        except LoadFailed as error:
            skip("the emulator figure", str(error))
            return
        cpu = Interpreter(model_path=str(model), num_threads=1)
        cpu.allocate_tensors()
        random, arrays = np.random.default_rng(0), []
        for detail in cpu.get_input_details():
            arrays.append(random.integers(0, 100, detail["shape"]).astype(detail["dtype"]))
            cpu.set_tensor(detail["index"], arrays[-1])
        calls = {"cpu": cpu.invoke, "npu": lambda: session.infer(*arrays)}
        times = take_turns(calls, settings.count(10), 10)
    against = ("LiteRT in process", times["cpu"])
    yield times["npu"].figure(f"{model.stem} on the Ethos-U emulator", against, at_most=200)
