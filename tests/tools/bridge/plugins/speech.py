"""A voice whose samples are its text's characters, and an ear that reads them back."""

from pathlib import Path

import numpy as np

from inferd.sdk.plugin import InvalidInput, Plugin, Response, decode, encode, plugin_interface_impl


@plugin_interface_impl(name="ear", version=1, api="1.0")
class Ear(Plugin):
    def sync_process(self, request):
        samples, language = decode(request.msg)
        assert (samples.dtype, samples.ndim) == (np.int16, 1)
        answers = {"count": f"{len(samples)} {samples.argmax()}", "number": 7}
        if language in answers:
            return Response(request.encode(answers[language]))
        return Response(request.encode("".join(map(chr, samples))))


@plugin_interface_impl(name="mouth", version=1, api="1.0")
class Mouth(Plugin):
    def get_option(self, session, option, data):
        return encode({"voices": ["plain", "loud"], "languages": ["en_GB"], "author": "tests"})

    def stream_process(self, request):
        text, voice = decode(request.msg)
        if voice not in (None, "plain", "loud"):
            raise InvalidInput(f"there is no voice {voice!r}")
        match text.split():
            case ["endless", path]:
                try:
                    while True:
                        yield Response(request.encode(16_000, np.zeros(5000, np.int16)))
                finally:
                    Path(path).touch()
            case ["floats"]:
                yield Response(request.encode(16_000, np.zeros(9)))
            case ["rates"]:
                for rate in (16_000, 8000):
                    yield Response(request.encode(rate, np.zeros(9, np.int16)))
            case ["Hush."]:
                return
        codes = np.array([*map(ord, text.upper() if voice == "loud" else text)], np.int16)
        for half in np.array_split(codes, 2):
            yield Response(request.encode(16_000, half))


@plugin_interface_impl(name="plain-mouth", version=1, api="1.0")
class PlainMouth(Mouth):
    get_option = Plugin.get_option
