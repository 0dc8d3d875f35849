"""The SDK of the spectrum plugin: what an application imports. Run it for a demonstration."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from inferd.sdk import InferdError, Service, aie


def check(code):
    if code != aie.RetCode.SUCCESS:
        raise InferdError(aie.last_error(), code)


class SpectrumSdk(aie.IClientCb):
    """Each request ends in `on_peak(request_id, hertz)` or `on_error(request_id, text)`."""

    def __init__(self, on_peak, on_error, dir=None):
        self._on_peak, self._on_error = on_peak, on_error
        self._config = aie.ConfigInfo("spectrum", dir)
        self._client = aie.ClientInfo()
        self._algorithm = aie.AlgorithmInfo(is_async=True, algorithm_type=101, algorithm_version=1)

    def create(self, sample_rate):
        check(aie.aie_client_init(self._config, self._client, self._algorithm, None))
        try:
            with aie.DataInfo() as rate, aie.DataInfo() as output:
                check(aie.process_encode(rate, sample_rate))
                check(aie.aie_client_prepare(self._client, self._algorithm, rate, output, self))
        except InferdError:
            aie.aie_client_destroy(self._client)
            raise

    def analyse(self, request_id, samples):
        algorithm = replace(self._algorithm, request_id=request_id)
        with aie.DataInfo() as request:  # which may be freed as soon as it is sent
            check(aie.process_encode(request, samples))
            check(aie.aie_client_async_process(self._client, algorithm, request))

    def destroy(self):
        """Returns once every request has had its callback."""
        try:
            check(aie.aie_client_release(self._client, self._algorithm, None))
        finally:
            aie.aie_client_destroy(self._client)

    def on_result(self, result, result_code, request_id):
        values = []
        if result_code or aie.process_decode(result, values):
            self._on_error(request_id, aie.last_error())
        else:
            self._on_peak(request_id, values[0])


def main():
    rate, answers = 16000, {}
    seconds = np.arange(rate) / rate
    clips = [*(np.sin(2 * np.pi * hertz * seconds) for hertz in (220, 440, 880)), np.zeros(0)]
    with Service(config=Path(__file__).with_name("inferd.toml")) as service:
        sdk = SpectrumSdk(
            on_peak=lambda clip, hertz: answers.update({clip: f"{hertz:.0f} Hz"}),
            on_error=lambda clip, text: answers.update({clip: text}),
            dir=service.dir,
        )
        sdk.create(rate)
        try:
            for number, clip in enumerate(clips):
                sdk.analyse(number, clip)
        finally:
            sdk.destroy()
    for number, answer in sorted(answers.items()):
        print(f"clip {number}: {answer}")


if __name__ == "__main__":
    main()
