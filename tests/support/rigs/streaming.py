"""Plugins that stream as each request says. A request is `encode(verb, *arguments)`."""

import ctypes
import itertools
import os
import threading
import time
from pathlib import Path

import numpy as np

from inferd.sdk.plugin import Plugin, Response, decode, plugin_interface_impl


def wait_for(condition):
    while not condition():
        time.sleep(0.002)


@plugin_interface_impl(name="streamer", version=1, api="1.0")
class Streamer(Plugin):
    """A stream's verb is a generator, and a request's a plain method."""

    stateless = True

    def load(self, context):
        self.made, self.open, self.endings = 0, 0, []

    def sync_process(self, request):
        verb, *arguments = decode(request.msg)
        return Response(request.encode(getattr(self, verb)(request, *arguments)))

    def batch_process(self, requests):
        """Each request has only a path, and the batch lasts until one of them is cancelled."""
        (path,) = decode(requests[0].msg)
        Path(f"{path}.reached").touch()
        wait_for(lambda: any(each.cancelled for each in requests))
        return [Response(each.encode("cut short")) for each in requests]

    def stream_process(self, request):
        verb, *arguments = decode(request.msg)
        self.made, self.open = 0, self.open + 1
        try:
            for value in getattr(self, verb)(request, *arguments):
                self.made += 1
                yield value if value is None else Response(request.encode(value))
        finally:
            self.open -= 1
            self.endings.append(request.cancelled)

    def state(self, request):
        return {"made": self.made, "open": self.open, "endings": self.endings, "pid": os.getpid()}

    def hoard(self, request, size):
        self.kept = np.ones(size, np.uint8)
        return os.getpid()

    def until_cancelled(self, request, path, in_thread=False):
        Path(f"{path}.reached").touch()
        waiter = threading.Thread(target=wait_for, args=[lambda: request.cancelled])
        waiter.start() if in_thread else waiter.run()
        wait_for(lambda: not waiter.is_alive())
        Path(f"{path}.cancelled").touch()
        return "cut short"

    def count(self, request, stop=None, pause=0):
        for number in itertools.islice(itertools.count(), stop):
            time.sleep(pause) if pause else None
            yield number

    def watchful(self, request):
        for number in itertools.count():
            time.sleep(0.001)
            if request.cancelled:
                return
            yield number

    def arrays(self, request, stop, size):
        return (np.full(size, number, np.int32) for number in self.count(request, stop))

    def rivals(self, request, stop):
        return (self.open for _ in self.count(request, stop, 0.001))

    def layers(self, request, size=2):
        for number in range(3):
            request.publish(f"step{number}", np.full(size, number))
            yield number

    def then(self, request, chunks, how, path=""):
        yield from range(chunks)
        if how == "raise":
            raise RuntimeError("told to fail")
        if how == "nothing":
            yield None
        elif how == "segfault":
            wait_for(Path(path).exists)
            ctypes.string_at(0)
        elif how == "gated":
            wait_for(Path(path).exists)
        elif how == "hang":
            time.sleep(1000)
        elif how == "wait":
            yield self.until_cancelled(request, path)
        elif how == "give up":
            self.until_cancelled(request, path)


@plugin_interface_impl(name="stateful-streamer", version=1, api="1.0")
class StatefulStreamer(Streamer):
    stateless = False


@plugin_interface_impl(name="two-streams", version=1, api="1.0")
class TwoStreams(Streamer):
    max_streams = 2
    sync_process = Plugin.sync_process
