"""Plugins that the C client's tests can steer. rig.h has the same operations."""

import os
import signal
import time
from pathlib import Path

from inferd.sdk.plugin import (
    Plugin,
    PluginError,
    Response,
    TensorSpec,
    decode,
    plugin_interface_impl,
)

ECHO, PID, CRASH, HOLD, HISTORY, RAISE, RECODE, SHARE, INODE = range(9)


def inode_of(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return int(line.split()[4])
    raise AssertionError


class Rig(Plugin):
    def prepare(self, session, data):
        if bytes(data) == b"crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if bytes(data) == b"refuse":
            raise ValueError("not today")
        session.state = [f"prepare:{data.length}"]
        return bytes(data)[::-1]

    def release(self, session, data, is_full_unload):
        if data.length:
            raise PluginError(f"released with {bytes(data).decode()}")

    def reset(self, session):
        session.state.append("reset")

    def set_option(self, session, option, data):
        if option == "bad":
            raise ValueError("no such option")
        session.state.append(f"{option}={bytes(data)[:8].decode()}")

    def get_option(self, session, option, data):
        return f"{option}?{bytes(data).decode()}".encode()

    def stream_process(self, request):
        """As many chunks as the operation says, or no end of them. Each has its number."""
        for number in range(request.operation or 2**31):
            yield Response(number.to_bytes(int(bytes(request.msg)), "little"))

    def sync_process(self, request):
        operation, data = request.operation, request.msg
        if operation == PID:
            return Response(str(os.getpid()).encode() + b"\0")
        if operation == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if operation == HOLD:  # makes the file that the input names, and waits until it is gone
            gate = Path(bytes(data).partition(b"\0")[0].decode())
            gate.touch()
            while gate.exists():
                time.sleep(0.002)
        if operation == HISTORY:
            return Response(" ".join(request.session.state).encode())
        if operation == RAISE:
            raise PluginError("as asked", int(bytes(data)))
        if operation == RECODE:
            return Response(request.encode(*decode(data)))
        if operation == SHARE:
            (array,) = decode(data)
            doubled = request.empty(array.shape, array.dtype)
            doubled[...] = array * 2
            return Response(request.encode(doubled, len(data.spans())))
        if operation == INODE:  # of the file that a tensor lies in
            return Response(b"%d\0" % inode_of(decode(data)[0].ctypes.data))
        return Response(data)


@plugin_interface_impl(name="stateful", version=3, api="1.0", algorithm_type=77)
class Stateful(Rig):
    pass


@plugin_interface_impl(name="stateless", version=1, api="1.0")
class Stateless(Rig):
    stateless = True


@plugin_interface_impl(name="wide", version=1, api="1.0")
class Wide(Rig):
    """Its description is too long for one packet."""

    inputs = tuple(TensorSpec(f"input {i:040}", "int8", (1, None), 0.5, -3) for i in range(1000))
    outputs = (TensorSpec("any", "float32", None),)


@plugin_interface_impl(name="mixed", version=1, api="1.0")
class Mixed(Rig):
    def sync_process(self, request):
        return Response(request.encode(*decode(request.msg), "no tensor"))
