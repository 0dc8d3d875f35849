"""A plugin with the faults that `inferd stress` must find."""

import os
from pathlib import Path

import psutil

from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl


@plugin_interface_impl(name="faulty", version=1, api="1.0")
class Faulty(Plugin):
    stateless = True

    def load(self, context):
        self.fault, self.kept, self.count = context.options.get("fault"), [], 0
        self.fuse = context.options.get("fuse")  # a file, for a fault that comes only once

    def sync_process(self, request):
        self.count += 1
        if self.fault == "memory":
            self.kept.append(b"x" * 20_000 + bytes(request.msg))
        if self.fault == "descriptors" and self.count % 20 == 0:
            os.dup(0)
        if self.fuse and self.count == 4 and Path(self.fuse).exists():
            Path(self.fuse).unlink()
            if self.fault == "worker":
                os._exit(3)
            siblings = psutil.Process().parent().children()
            next(each for each in siblings if "inferd.runtime.server" in each.cmdline()).kill()
        return Response(b"wrong" if self.fault == "answers" and self.count % 5 == 0 else b"right")
