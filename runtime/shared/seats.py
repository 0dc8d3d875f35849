"""A resource's table: the seats of its workers in shared memory, and a lock that the kernel keeps.

The seats only advise. They are read without a lock, which a stopped worker could keep, so a reader
may see one that is half changed and then looks again soon. Only the kernel's lock keeps jobs apart.
It belongs to an open file, of which each seat has its own, so it also works between threads.

A turn locks the first byte. A turn that is lent to an engine which the holder calls locks the next
one, and so on. Nobody can take a byte while a later one is locked.
"""

import fcntl
import mmap
import os
import socket
import struct
from contextlib import suppress

from msgspec.structs import astuple

from inferd.runtime.shared.turn_rules import Seat, next_up

MAX_SEATS = 256

_F_OFD_SETLK = 37  # fcntl.h. Some builds of Python lack the name.
_FLOCK = struct.Struct("hhqqi0q")
_COUNT = struct.Struct("q")  # of the seats that have ever been in use, which follow it
_SEAT = struct.Struct("q24pqqqddddddqdd")

SIZE = _COUNT.size + MAX_SEATS * _SEAT.size


class Table:
    """One seat's view of the table. It owns `fd`, and `bell`, a datagram socket to ring from."""

    def __init__(self, fd: int, bell: socket.socket, number: int, folder: str) -> None:
        self.fd, self.bell, self.number = fd, bell, number
        self._folder = os.fsencode(folder) + b"/"
        self._memory = mmap.mmap(fd, SIZE)
        self._place = slice(at := _COUNT.size + number * _SEAT.size, at + _SEAT.size)

    def add(self, seat: Seat) -> None:
        """Fill the seat for its worker. Only the server does this."""
        self.write(seat)
        self._memory[: _COUNT.size] = _COUNT.pack(max(self._count(), self.number + 1))

    def read(self) -> list[Seat]:
        rows = self._memory[_COUNT.size : _COUNT.size + self._count() * _SEAT.size]
        return [Seat(*row) for row in _SEAT.iter_unpack(rows)]

    def write(self, seat: Seat) -> None:
        self._memory[self._place] = _SEAT.pack(*astuple(seat))  # `pack_into` would first zero it

    def lock(self, depth: int) -> bool:
        try:
            self._set(fcntl.F_WRLCK, depth - 1)
        except BlockingIOError:
            return False
        self._set(fcntl.F_UNLCK, depth)
        return True

    def unlock(self) -> None:
        self._set(fcntl.F_UNLCK, 0)

    def pass_on(self, now: float) -> None:
        """Wake whoever can go on, now that this seat has made way."""
        seats = self.read()
        if any(each.depth for each in seats):
            return
        if (chosen := next_up(seats, now)) is not None and chosen is not seats[self.number]:
            self.ring(chosen)

    def ring(self, seat: Seat) -> None:
        with suppress(OSError):  # it has been rung already, or it has just died
            self.bell.sendto(b"!", socket.MSG_DONTWAIT, self._folder + seat.bell)

    def close(self) -> None:
        self._memory.close()
        self.bell.close()
        os.close(self.fd)

    def _count(self) -> int:
        count: int = _COUNT.unpack_from(self._memory)[0]
        return count

    def _set(self, kind: int, first: int) -> None:
        """Lock or unlock every byte from `first` on."""
        fcntl.fcntl(self.fd, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, first, 0, 0))
