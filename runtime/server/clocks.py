"""Working out how far a time namespace shifts a client's monotonic clock from ours."""

from contextlib import suppress
from pathlib import Path

SENDING_TIME = 0.25  # the longest that a client is taken to need from reading its clock to sending


def offset(clock: float, earliest: float, now: float, stated: float | None) -> float:
    """Give what to add to a client's times, from a message that it sent between these two moments.

    `stated` is the kernel's word, if it gives one. A message's age is otherwise all the evidence,
    and it counts only if waiting to be read cannot explain it.
    """
    if stated is not None and clock + stated <= now + 1e-3:
        return stated
    return 0.0 if earliest - SENDING_TIME <= clock <= now else now - clock


def stated_offset(pid: int) -> float | None:
    """Ask the kernel, which may hide a process of another user or of another pid namespace."""
    with suppress(OSError, ValueError):
        return _of("self") - _of(pid)
    return None


def _of(process: int | str) -> float:
    _, seconds, nanoseconds = Path(f"/proc/{process}/timens_offsets").read_text().split()[:3]
    return int(seconds) + int(nanoseconds) / 1e9
