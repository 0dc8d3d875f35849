"""Serve a model to two processes, kill its worker, and carry on."""

import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from numpy.typing import NDArray

from inferd.sdk import Client, Service, ServiceDeadEvent

Array = NDArray[Any]


def classify(folder: Path, channel: Literal["zmq", "lane"], images: Array, labels: Array) -> str:
    """What each of the two client processes does."""
    with Client(folder) as client, client.prepare("digits", channel=channel) as session:
        guesses = [session.infer(image[None]).argmax() for image in images]
    right = (guesses == labels).sum()
    return f"process {os.getpid()} over {channel}: {right} of {len(labels)} held-out digits right"


def survive_a_crash(folder: Path, image: Array, label: int) -> None:
    deaths: SimpleQueue[ServiceDeadEvent] = SimpleQueue()
    with Client(folder, on_service_dead=deaths.put) as client, client.prepare("digits") as session:
        (worker,) = client.status()["engines"]["digits"]["workers"]
        print(f"\nKilling worker {worker['pid']}")
        start = time.perf_counter()

        def say(text: str) -> None:
            print(f"  after {(time.perf_counter() - start) * 1000:3.0f} ms, {text}")

        os.kill(worker["pid"], signal.SIGKILL)
        say(f"on_service_dead: {deaths.get(timeout=30).cause}")
        say(f"the same session reads a {label} as {session.infer(image[None]).argmax()}")
        status = client.status()
        (worker,) = status["engines"]["digits"]["workers"]
        print(
            f"Worker {worker['pid']} serves now, and {status['buffers']['live']} buffers are live"
        )


def main() -> None:
    from train import train  # here, so that the client processes do without scikit-learn

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "digits.tflite")
        images, labels = train(model)
        print(f"Trained {model.name}: int8, {model.stat().st_size} bytes")
        with Service(models=[model]) as service:
            with ProcessPoolExecutor(
                2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
            ) as pool:
                clients = [
                    pool.submit(classify, service.dir, "zmq", images[::2], labels[::2]),
                    pool.submit(classify, service.dir, "lane", images[1::2], labels[1::2]),
                ]
                for client in clients:
                    print(f"  {client.result()}")
            survive_a_crash(service.dir, images[0], labels[0])


if __name__ == "__main__":
    main()
