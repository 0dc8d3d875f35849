"""Echo their input, like the sample plugins of the original. The operation selects a mishap."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferd.sdk.plugin import Plugin, PluginError, Response, plugin_interface_impl

ECHO, VERSION, RAISE, OWN_CODE, EXIT, WAIT, CODE_ZERO = range(7)


class Sample(Plugin):
    stateless = True

    def prepare(self, session, data):
        if bytes(data) == b"fail":
            raise PluginError("cannot prepare", 3002)
        return bytes(data) or b"default"

    def release(self, session, data, is_full_unload):
        if bytes(data) == b"fail":
            raise PluginError("cannot release", 3002)
        if data.length:
            Path(os.fsdecode(bytes(data))).write_text(str(is_full_unload))

    def set_option(self, session, option, data):
        session.state[option] = bytes(data)

    def get_option(self, session, option, data):
        return session.state[option] + bytes(data)

    def answer(self, request):
        operation = request.operation
        if operation == VERSION:
            return Response(bytes([self.declaration.version]))
        if operation == RAISE:
            raise RuntimeError("as told")
        if operation in (OWN_CODE, CODE_ZERO):
            raise PluginError("with a code", 3001 if operation == OWN_CODE else 0)
        if operation == EXIT:
            os._exit(1)
        while operation == WAIT and Path(os.fsdecode(bytes(request.msg))).exists():
            time.sleep(0.005)
        return Response(request.msg if request.msg.length else b"default")


@plugin_interface_impl(name="sample-sync", version=1, api="1.0", algorithm_type=0)
class Sync(Sample):
    sync_process = Sample.answer


@plugin_interface_impl(name="sample-sync", version=2, api="1.0", algorithm_type=0)
class SecondSync(Sync):
    pass


@plugin_interface_impl(name="sample-async", version=1, api="1.0", algorithm_type=1)
class Async(Sample):
    def load(self, context):
        self._thread = ThreadPoolExecutor(1)

    def async_process(self, request, callback):
        future = self._thread.submit(self.answer, request)
        future.add_done_callback(lambda done: callback(done.exception() or done.result()))
