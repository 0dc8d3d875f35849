"""The SDK of the loudness plugin: what an application imports. Run it for a demonstration."""

from pathlib import Path

import numpy as np

from inferd.sdk import InferdError, Service, aie

OPTION_FLOOR = 1


def check(code):
    if code != aie.RetCode.SUCCESS:
        raise InferdError(aie.last_error(), code)


class LoudnessSdk(aie.IServiceDeadCb):
    """Keeps the three structures that the calls need, and frees every buffer that it gets."""

    def __init__(self, dir=None):
        self._config = aie.ConfigInfo("loudness", dir)
        self._client = aie.ClientInfo()
        self._algorithm = aie.AlgorithmInfo(algorithm_type=100, algorithm_version=1)

    def create(self):
        check(aie.aie_client_init(self._config, self._client, self._algorithm, self))
        try:
            with aie.DataInfo() as output:
                check(aie.aie_client_prepare(self._client, self._algorithm, None, output))
        except InferdError:
            aie.aie_client_destroy(self._client)
            raise

    def measure(self, samples):
        values = []
        with aie.DataInfo() as request, aie.DataInfo() as result:
            check(aie.process_encode(request, samples))
            check(aie.aie_client_sync_process(self._client, self._algorithm, request, result))
            check(aie.process_decode(result, values))
        return values[0]

    def set_floor(self, decibels):
        with aie.DataInfo() as option:
            check(aie.process_encode(option, decibels))
            check(aie.aie_client_set_option(self._client, OPTION_FLOOR, option))

    def destroy(self):
        try:
            check(aie.aie_client_release(self._client, self._algorithm, None))
        finally:
            aie.aie_client_destroy(self._client)

    def on_service_dead(self):
        print(f"loudness: {aie.last_error()}")  # the next call finds the replacement by itself


def main():
    tone = (16384 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)).astype(np.int16)
    with Service(config=Path(__file__).with_name("inferd.toml")) as service:
        sdk = LoudnessSdk(service.dir)
        sdk.create()
        try:
            print(f"a tone at half scale: {sdk.measure(tone):.1f} dB")
            sdk.set_floor(-60)
            print(f"silence: {sdk.measure(np.zeros_like(tone)):.1f} dB")
        finally:
            sdk.destroy()


if __name__ == "__main__":
    main()
