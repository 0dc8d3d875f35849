"""The Frigate bridge's way to its engine, through a service that may come and go."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

from inferd.runtime.shared.log import log
from inferd.sdk import Client, DeadlineExceeded, Service
from inferd.sdk.vision import ObjectDetector


class Detecting:
    """Holds a detector. With `config` it also holds a private service, and replaces a dead one."""

    def __init__(self, engine: str, folder: str | None, config: str | None) -> None:
        self._engine, self._folder, self._config = engine, folder, config
        self._client: Client | None = None
        self._detector: ObjectDetector | None = None
        # A service may take longer to start than Frigate may be kept waiting.
        self._starter = ThreadPoolExecutor(1)
        self._service: Future[Service] | None = None
        if config:
            self._service = Future()
            self._service.set_result(Service(config=config))

    def detector(self, deadline: float) -> ObjectDetector:
        """Raises `ConfigError` if the private service has died and cannot start again."""
        if self._service is not None:
            self._folder = str(self._live_service(deadline).dir)
        if self._detector is None:
            client = self._client = self._client or Client(self._folder)
            client.timeout = time_until(deadline)
            self._detector = ObjectDetector(self._engine, client=client)
        return self._detector

    def close(self) -> None:
        with ExitStack() as stack, self._starter:
            if self._service is not None and self._service.exception() is None:
                stack.callback(self._service.result().close)
            self._disconnect()

    def _live_service(self, deadline: float) -> Service:
        assert self._service is not None
        if self._service.done():
            service = self._service.result()
            if not os.waitid(os.P_PID, service.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return service
            log.warning("the private service has ended, and starts again")
            self._disconnect()
            service.close()
            self._service = self._starter.submit(Service, config=self._config)
        if not wait([self._service], time_until(deadline)).done:
            raise DeadlineExceeded("the private service is still starting")
        return self._service.result()

    def _disconnect(self) -> None:
        client, self._client, self._detector = self._client, None, None
        if client is not None:
            client.close()


def time_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
