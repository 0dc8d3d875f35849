"""A real model through the service, against LiteRT in the caller's own process."""

from collections.abc import Iterator

import numpy as np

from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns


def measure(settings: Settings) -> Iterator[Figure]:
    model = settings.model
    if model is None:
        skip("the model figures", "give --model or --data")
        return
    with (
        Service([model]) as service,
        Client(service.dir) as client,
        client.prepare(model.stem, channel="lane") as lane,
        client.prepare(model.stem, channel="zmq") as zmq,
    ):
        from ai_edge_litert.interpreter import Interpreter  # the engine has shown that it is there

        interpreter = Interpreter(model_path=str(model), num_threads=1)
        interpreter.allocate_tensors()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        random = np.random.default_rng(0)
        arrays = [random.integers(0, 100, each["shape"]).astype(each["dtype"]) for each in inputs]

        def in_process() -> object:
            for detail, array in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(detail["index"], array)
            interpreter.invoke()
            return [interpreter.get_tensor(detail["index"]) for detail in outputs]

        calls = {
            "own": in_process,
            "lane": lambda: lane.infer(*arrays),
            "zmq": lambda: zmq.infer(*arrays),
        }
        times = take_turns(calls, settings.count(20), 100)
        own = ("LiteRT in process", times["own"])
        yield times["lane"].figure(f"{model.stem}, lane, back to back", own, at_most=1.75)
        yield times["zmq"].figure(f"{model.stem}, zmq, back to back", own)
        times = take_turns(calls, settings.count(10), 10, gap=1 / 30)
        own = ("LiteRT in process", times["own"])
        yield times["lane"].figure(f"{model.stem}, lane, 30 requests a second", own)
