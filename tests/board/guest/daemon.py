"""Calls the engines that its arguments name, in turn, and prints how each call ended."""

import itertools
import sys
import time
from pathlib import Path

import numpy as np

from inferd.sdk import Client, InferdError

with Client(timeout=300) as client:
    channels = itertools.cycle(["zmq", "lane"])
    sessions = [client.prepare(name, channel=next(channels)) for name in sys.argv[1:]]
    for session in itertools.cycle(sessions):
        case = Path("/srv/cases", session.engine)
        try:
            outputs = session.infer_named(np.load(case / "input.npy"))
        except InferdError as error:
            print(session.engine, type(error).__name__, flush=True)
        else:
            answer = b"".join(output.tobytes() for output in outputs.values())
            is_right = answer == (case / "expected").read_bytes()
            print(session.engine, "right" if is_right else "wrong", flush=True)
        time.sleep(0.2)
