import threading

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
