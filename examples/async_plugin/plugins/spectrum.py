"""An asynchronous plugin: finds the strongest frequency in audio, on threads of its own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inferd.sdk.plugin import InvalidInput, Plugin, Response, decode, plugin_interface_impl

THREADS = 2


@plugin_interface_impl(name="spectrum", version=1, api="1.0", algorithm_type=101)
class Spectrum(Plugin):
    stateless = True
    concurrency = THREADS  # further requests wait in the worker's queue, where priorities count

    def load(self, context):
        self._threads = ThreadPoolExecutor(THREADS)

    def unload(self):
        self._threads.shutdown()

    def prepare(self, session, data):
        (session.state["rate"],) = decode(data)

    def async_process(self, request, callback):
        # The input is borrowed until the callback, which must run whether the work fails or not.
        future = self._threads.submit(self._analyse, request)
        future.add_done_callback(lambda done: callback(done.exception() or done.result()))

    def _analyse(self, request):
        (samples,) = decode(request.msg)
        if np.ndim(samples) != 1 or len(samples) < 2:
            raise InvalidInput("the input must be an array of at least two samples")
        strongest = np.abs(np.fft.rfft(samples)).argmax()
        hertz = float(strongest * request.session.state["rate"] / len(samples))
        return Response(request.encode(hertz))
