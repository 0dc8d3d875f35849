"""A program that signals itself at every point of a call where CPython runs signal handlers.

Those are the start of a function, a jump back, the return from a call, and the inside of pyzmq.
"""

import dis
import faulthandler
import gc
import itertools
import signal
import sys
import time
import warnings
from contextlib import suppress

import numpy as np
import psutil

from inferd.sdk import Client, Closed, InferdError, decode

BIG = 20_000
STUCK = 30  # seconds at one point. All of them together take as long as the load makes it.
CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}


def signal_at(point, call):
    """Run `call`, and say whether it has that many points."""
    points, previous = itertools.count(), {}

    def trace(frame, event, argument):
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        here = event == "call"
        if event == "exception":  # a call that raises runs no handler on its way out
            previous[frame] = None
        elif event == "opcode":
            name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            here = previous.get(frame) in CALLS or "BACKWARD" in name
            here |= name in CALLS and frame.f_globals["__name__"] == "inferd.ipc.zeromq"
            previous[frame] = name
        if here and next(points) == point:
            previous.clear()
            sys.settrace(None)
            signal.raise_signal(signal.SIGUSR1)
        return trace

    sys._getframe().f_trace_opcodes = True
    gc.disable()  # a collection runs other libraries' callbacks, which would swallow the interrupt
    with suppress(KeyboardInterrupt, Closed):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(None)
            gc.enable()
    return next(points) > point


def each_point():
    """Count them, and end this program if one is stuck."""
    for point in itertools.count():
        faulthandler.dump_traceback_later(STUCK, exit=True)
        yield point


def calls_of(session, request, growth=0):
    return {
        "small": lambda: session.infer(np.arange(9)),
        "large": lambda: session.infer(np.arange(BIG)),
        "growing": lambda: session.infer(np.zeros(70_000 + 5000 * growth, "uint8")),
        "process": lambda: session.process(request).free(),
        "submit": lambda: session.submit(request).result().free(),
        "option": lambda: session.set_option(1, b"x"),
    }


def interrupt_everywhere(folder, channel, kind):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with (
        Client(folder, timeout=20) as client,
        client.prepare("stateful", channel=channel) as session,
    ):
        with client.encode(np.arange(BIG)) as request:
            for point in each_point():
                calls_of(session, request, point)[kind]()
                reached = signal_at(point, calls_of(session, request, point + 1)[kind])
                assert session.infer("count") == point + 1
                assert session.infer(np.full(BIG, point)).sum() == BIG * point
                assert request.wait_returned(20)
                if not reached:
                    break
        while gc.collect() or client.status()["buffers"]["live"]:
            time.sleep(0.01)
    return point


def call_everywhere(folder, channel, kind):
    def handler(*_):
        try:
            assert session.infer("echo", 7) == 7
        except InferdError as error:
            assert "cannot wait" in str(error)

    signal.signal(signal.SIGUSR1, handler)
    with (
        Client(folder) as client,
        client.prepare("stateful", channel=channel) as session,
        client.encode("burn", 0.002) as request,
    ):
        call = calls_of(session, request)[kind]
        return next(point for point in each_point() if not signal_at(point, call))


def close_everywhere(folder, channel, kind):
    for point in each_point():
        client = Client(folder, timeout=20)
        session = client.prepare("stateful", channel=channel)
        signal.signal(signal.SIGUSR1, lambda *_: client.close())  # noqa: B023
        with client.encode(np.arange(BIG)) as request:
            call = calls_of(session, request)[kind]
            with session.process(request) as result:
                assert decode(result)[0].size == BIG
            call()
            reached = signal_at(point, call)
            if reached:
                with suppress(Closed):
                    call()
                    raise AssertionError(f"the session is open after a close at point {point}")
        client.close()
        if not reached:
            return point
    raise AssertionError


def main():
    warnings.simplefilter("ignore", ResourceWarning)  # of a result that an interrupt has dropped
    faulthandler.dump_traceback_later(STUCK, exit=True)
    what, *arguments = sys.argv[1:]
    me = psutil.Process()
    before = me.num_fds()
    points = globals()[what](*arguments)
    while gc.collect() or me.num_fds() > before:
        time.sleep(0.01)
    print(points)


if __name__ == "__main__":
    main()
