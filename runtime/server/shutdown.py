"""Stopping the service in an order that loses no accepted request.

A plugin may call another engine to answer a request. So an engine drains only once no worker has a
session with it, and workers may still open sessions, which starts an engine again.
"""

import os
from collections.abc import Mapping

from inferd.runtime.server.clients import Credentials
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.process import processes
from inferd.runtime.server.worker import WorkerRecord


class Shutdown:
    def __init__(self, context: Context, engines: Mapping[str, Engine], reason: str) -> None:
        self._context, self._engines, self._reason = context, engines, reason

    def advance(self) -> None:
        engines = self._engines.values()
        for engine in engines:
            if not any(self.serves(each.client.who) for each in engine.session_records):
                engine.stop(self._reason)
        if all(each.state in ("loading", "ready") for each in self._workers()):
            for engine in engines:  # which call each other in a circle
                engine.stop(self._reason)

    def serves(self, who: Credentials) -> bool:
        """Say whether that is a worker, or a process that a worker has started."""
        try:
            return who.pid > 0 and os.getpgid(who.pid) in {each.pid for each in self._workers()}
        except OSError:
            return False

    def _workers(self) -> list[WorkerRecord]:
        return [worker for each in processes(self._context) for worker in each.workers]
