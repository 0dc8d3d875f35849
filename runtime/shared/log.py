"""The service's log: one event a line, on standard error."""

import logging
import os
import sys
import threading
from typing import Any

TRACE = 5

log = logging.getLogger("inferd")

_LEVELS = {"trace": TRACE, "debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
_SYSLOG = {50: 2, 40: 3, 30: 4, 20: 6}  # the priorities of sd-daemon(3)
_role = {"role": ""}
_thread = threading.local()  # may have a `role` that goes before that of the process


class _OneLine(logging.Formatter):
    """It escapes line breaks and other control characters, so that no text can forge a line."""

    def __init__(self, journal: bool) -> None:
        stamp = "" if journal else "%(asctime)s %(levelname)s "
        super().__init__(f"{stamp}%(role)s: %(message)s", defaults=_role)
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        vars(record).update(vars(_thread))
        line = printable(super().format(record))
        return f"<{_SYSLOG.get(record.levelno, 7)}>{line}" if self._journal else line


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def journal_stream(fd: int) -> str:
    """Give what systemd puts in JOURNAL_STREAM, if journald reads this descriptor."""
    found = os.fstat(fd)
    return f"{found.st_dev}:{found.st_ino}"


def name_process(process: str) -> None:
    _role["role"] = process


def name_thread(role: str) -> None:
    _thread.role = role


def start_logging(process: str, stream: Any = None) -> None:
    """INFERD_LOG names the level. A `stream` needs only `write`."""
    name_process(process)
    logging.addLevelName(TRACE, "TRACE")
    journal = os.environ.get("JOURNAL_STREAM") == journal_stream(2)
    handler = logging.StreamHandler(stream or sys.stderr)
    handler.setFormatter(_OneLine(journal))
    wanted = os.environ.get("INFERD_LOG", "info").lower()
    level = _LEVELS.get(wanted, logging.INFO)
    logging.basicConfig(handlers=[handler], level=max(level, logging.INFO), force=True)
    log.setLevel(level)
    if wanted not in _LEVELS:
        log.warning("INFERD_LOG is %r, and not one of %s", wanted, ", ".join(_LEVELS))
