"""What every contender's script runs, in its own environment: as the server, or as one client.

All do the same work. The server reads the first byte of a frame and answers with it.
"""

import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

LARGEST = 1920 * 1080 * 3

Call = Callable[[], int]


class Place(NamedTuple):
    variant: str
    folder: Path
    port: int
    seat: int  # of a client among those that run at once


# Gives a call that copies the frame in each time, or else one that sends it from where it lies.
Prepare = Callable[[bytes, bool], Call]


def play(
    serve: Callable[[Place], None], connect: Callable[[Place], AbstractContextManager[Prepare]]
) -> None:
    role, variant, folder, port, seat = sys.argv[1:]
    place = Place(variant, Path(folder), int(port), int(seat))
    if role == "serve":
        serve(place)
        return
    with connect(place) as prepare:
        print(flush=True)
        for number, line in enumerate(sys.stdin):
            size, copied, gap, seconds = json.loads(line)
            mark = 1 + (place.seat * 50 + number) % 255
            call = prepare(bytes([mark]) * size, copied)
            _time(call, mark, 0, 0.1)
            print(json.dumps(_time(call, mark, gap, seconds)), flush=True)


def _time(call: Call, expected: int, gap: float, seconds: float) -> list[float]:
    times, until = [], perf_counter() + seconds
    while (start := perf_counter()) < until:
        answer = call()
        times.append(perf_counter() - start)
        if answer != expected:
            raise AssertionError(f"the answer is {answer}, and {expected} was sent")
        if gap:
            sleep(gap)
    return times
