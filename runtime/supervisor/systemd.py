"""Telling systemd how the service is doing, as sd_notify(3) describes."""

import os
import socket

from inferd.runtime.shared.log import log


class Notifier:
    """It takes its settings out of the environment, so that no child speaks for the service."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog = os.environ.pop("WATCHDOG_USEC", "")
        self.watchdog_interval = int(watchdog) / 2e6 if watchdog.isdecimal() else None

    def send(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
