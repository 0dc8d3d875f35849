"""Gives its text back a word at a time. Some words make it do something else."""

import json
import time
from pathlib import Path

from inferd.sdk import TensorSpec
from inferd.sdk.plugin import InvalidInput, Plugin, Response, decode, plugin_interface_impl


@plugin_interface_impl(name="writer", version=1, api="1.0")
class Writer(Plugin):
    stateless = True

    def stream_process(self, request):
        text, *parameters = decode(request.msg)
        for word in text.split():
            if word == "refuse":
                raise InvalidInput("as told")
            if word.startswith("/"):
                Path(word).touch()
                while not request.cancelled:
                    time.sleep(0.005)
                Path(word).unlink()
            special = {"number": 7, "parameters": json.dumps(parameters), "lines": "é\n\ndata: \r"}
            yield Response(request.encode(special.get(word, word)))
        while text == "endless":
            yield Response(request.encode("x" * 100_000))


@plugin_interface_impl(name="ticker", version=1, api="1.0")
class Ticker(Plugin):
    stateless = True
    inputs = outputs = (TensorSpec("x", "float32", (1,)),)

    def sync_process(self, request):
        return Response(request.encode(*decode(request.msg)))

    def stream_process(self, request):
        while True:
            time.sleep(0.02)
            yield Response(request.encode("tick"))


@plugin_interface_impl(name="shouter", version=1, api="1.0")
class Shouter(Plugin):
    def sync_process(self, request):
        return Response(request.encode(decode(request.msg)[0].upper()))
