"""Does what its one input says, and reports who did it."""

import os
import time
from pathlib import Path

import numpy as np

from inferd.sdk.plugin import Plugin, Response, TensorSpec, decode, plugin_interface_impl


@plugin_interface_impl(name="puppet", version=1, api="1.0")
class Puppet(Plugin):
    stateless = True
    inputs = (TensorSpec("command", "str", ()),)
    outputs = (TensorSpec("report", "object", None),)

    def sync_process(self, request):
        verb, _, path = decode(request.msg)[0].item().partition(" ")
        if verb == "zeros":
            return Response(request.encode(np.zeros(int(path), "uint8")))
        if verb == "exit":
            os._exit(1)
        if verb == "raise":
            raise RuntimeError("as told")
        if verb == "wait":
            Path(path).touch()
            while Path(path).exists():
                time.sleep(0.005)
        state = request.session.state
        state["calls"] = state.get("calls", 0) + 1
        return Response(request.encode({"pid": os.getpid(), **state}))


@plugin_interface_impl(name="stateful-puppet", version=1, api="1.0")
class StatefulPuppet(Puppet):
    stateless = False
