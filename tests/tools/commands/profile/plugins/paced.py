"""Plugins whose steps take known times."""

import os
import threading
import time

import numpy as np

from inferd.sdk.kinds import Kernel, Layers, OperatorTime, Profile, register_layers
from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl

ROW = np.zeros((1, 4), "float32")


class Napping(Kernel):
    def run(self, inputs, empty):
        time.sleep(0.02)
        return [inputs[0].copy()]


class Dozing(Napping):
    def profile(self, inputs):
        time.sleep(1.5)
        return Profile("By the [bold]clock.", [OperatorTime("\x1b[2Jnap", "SLEEP", 0.02)])


class Failing(Napping):
    def profile(self, inputs):
        raise RuntimeError("no counters")


@register_layers(name="Nap", api="1.0")
class Nap(Layers):
    def load(self, node, graph, target):
        return {"doze": Dozing, "fail": Failing}.get(node.name, Napping)()


@plugin_interface_impl(name="paced", version=1, api="1.0")
class Paced(Plugin):
    stateless = True

    def load(self, context):
        self.run = context.open_model().run

    def sync_process(self, request):
        if bytes(request.msg) == b"die" and request.session.state.get("served") == 7:
            os._exit(1)
        request.session.state["served"] = request.session.state.get("served", 0) + 1
        time.sleep(0.01)
        self.run([ROW])
        time.sleep(0.03)
        return Response()


@plugin_interface_impl(name="later", version=1, api="1.0")
class Later(Plugin):
    def load(self, context):
        self.model = context.open_model()

    def async_process(self, request, callback):
        def work():
            self.model.run([ROW], request)
            callback(Response())

        threading.Timer(0.01, work).start()
