import threading
import tracemalloc
from functools import partial

import numpy as np

from inferd.sdk.plugin import Plugin, Response, decode, plugin_interface_impl


def run(request):
    """The request is an order and its arguments."""
    order, *arguments = decode(request.msg)
    if order == "double":
        work = np.array(arguments[0])
        request.publish("given", work)
        work *= 2
        request.publish("doubled", work, inputs=arguments)
        return Response(request.encode(work))
    if order == "named":
        for index, name in enumerate(arguments):
            request.publish(name, np.int32(index))
    elif order in ("large", "changed"):
        work = np.arange(arguments[0] // 4, dtype="uint32")
        request.publish("large", work)
        work[0] = order == "changed"
    elif order == "odd":
        grid = np.arange(600_000, dtype=">i4").reshape(600, 1000)
        request.publish("odd", grid.T, np.zeros((0, 3)), np.array(["é", "ab"]), [True, False])
    elif order == "objects":
        request.publish("objects", np.array([None]))
        request.publish("later", 1.5)
    elif order == "raise":
        request.publish("before", 1.5)
        raise ValueError("as ordered")
    return Response(request.encode(request.dumping))


@plugin_interface_impl(name="publisher", version=1, api="1.0")
class Publisher(Plugin):
    stateless = True

    def sync_process(self, request):
        return run(request)


@plugin_interface_impl(name="threaded", version=1, api="1.0")
class Threaded(Plugin):
    def async_process(self, request, callback):
        if decode(request.msg)[0] == "raise":
            run(request)
        threading.Thread(target=lambda: callback(run(request))).start()


@plugin_interface_impl(name="batcher", version=1, api="1.0")
class Batcher(Plugin):
    """Publishes one array for each of eight requests, then tells each what memory that took."""

    concurrency = 8

    def load(self, context):
        self.callbacks, self.table = [], np.ones(400_000, "uint8")
        tracemalloc.start()

    def async_process(self, request, callback):
        before = tracemalloc.get_traced_memory()[0]
        request.publish("table", self.table)
        taken = tracemalloc.get_traced_memory()[0] - before
        self.callbacks.append(partial(callback, Response(request.encode(taken))))
        if len(self.callbacks) == self.concurrency:
            while self.callbacks:
                self.callbacks.pop()()
