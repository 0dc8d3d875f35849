"""A synchronous plugin: how loud a piece of 16-bit audio is, in decibels below full scale."""

import math

import numpy as np

from inferd.sdk.plugin import InvalidInput, Plugin, Response, decode, encode, plugin_interface_impl

OPTION_FLOOR = 1  # the level reported for anything quieter, such as silence


@plugin_interface_impl(name="loudness", version=1, api="1.0", algorithm_type=100)
class Loudness(Plugin):
    stateless = True  # options are no state: the client sets them again on a new worker

    def prepare(self, session, data):
        session.state["floor"] = -96.0

    def sync_process(self, request):
        (samples,) = decode(request.msg)
        if not isinstance(samples, np.ndarray) or samples.dtype != np.int16 or not samples.size:
            raise InvalidInput("the input must be an array of int16 samples, and not empty")
        power = np.mean(np.square(samples / 32768))
        level = 10 * math.log10(power) if power else -math.inf
        return Response(request.encode(max(level, request.session.state["floor"])))

    def set_option(self, session, option, data):
        if option != OPTION_FLOOR:
            return super().set_option(session, option, data)  # which refuses it
        session.state["floor"] = float(decode(data)[0])
        return None

    def get_option(self, session, option, data):
        if option != OPTION_FLOOR:
            return super().get_option(session, option, data)
        return encode(session.state["floor"])
