"""Shared memory, messages and channels: what every inferd process has in common."""

from inferd.ipc import syscalls

syscalls.supply()
