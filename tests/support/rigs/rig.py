"""Plugins that do what each request says. A request is `encode(verb, *arguments)`."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from inferd.sdk.plugin import Plugin, PluginError, Response, decode, plugin_interface_impl


def wait_at(gate):
    """Say that we are here, and wait until the test opens the gate."""
    Path(f"{gate}.reached").touch()
    while not Path(gate).exists():
        time.sleep(0.002)


def misbehave(how):
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "exit":
        os._exit(0)
    elif how == "sys.exit":
        sys.exit(0)
    elif how == "raise":
        raise RuntimeError("told to fail")
    elif how == "loop":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            pass
    elif how == "deadlock":  # in native code, with the GIL held
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    elif how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)


@plugin_interface_impl(name="rig", version=1, api="1.0", algorithm_type=7)
class Rig(Plugin):
    stateless = True
    batch = 1

    @dataclass
    class Options:
        on_load: Path | None = None  # a file that says how loading misbehaves, while it exists
        device: Path | None = None  # a file that one worker at a time can hold
        journal: Path | None = None
        label: str = ""

    def load(self, context):
        self.options, self.kept, self.order = context.options, [], []
        if self.options.on_load and self.options.on_load.exists():
            how = self.options.on_load.read_text()
            wait_at(how) if how.startswith("/") else misbehave(how)
        if self.options.device:
            import fcntl

            self.device = self.options.device.open("a")
            fcntl.flock(self.device, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def note(self, *words):
        if self.options.journal:
            with self.options.journal.open("a") as journal:
                print(*words, file=journal)

    def unload(self):
        self.note("unload")

    def prepare(self, session, data):
        misbehave(bytes(data).decode())
        if bytes(data) == b"hoard":
            self.kept.append(b"x" * 60_000_000)
        session.state.update(count=0, data=bytes(data), options={})
        return b"prepared " + bytes(data)

    def release(self, session, data, is_full_unload):
        self.note("release", session.pid, bytes(data), is_full_unload)
        misbehave(bytes(data).decode())

    def set_option(self, session, option, data):
        if option == "refused":
            raise PluginError("no such thing", 77)
        session.state["options"][option] = bytes(data)

    def get_option(self, session, option, data):
        return session.state["options"].get(option, bytes(data))

    def sync_process(self, request):
        return self.answer(request)

    def batch_process(self, requests):
        def outcome(request):
            try:
                return self.answer(request)
            except PluginError as error:
                return error

        self.batch = len(requests)
        try:
            return list(map(outcome, requests))
        finally:
            self.batch = 1

    def do_batch(self, request):
        return self.batch

    def answer(self, request):
        verb, *arguments = decode(request.msg)
        if not isinstance(verb, str):  # an array, which comes back
            return self.do_echo(request, verb)
        result = getattr(self, f"do_{verb}")(request, *arguments)
        return result if isinstance(result, Response) else Response(request.encode(result))

    def do_echo(self, request, *values):
        return Response(request.encode(*values))

    def do_unencoded(self, request, value):
        return Response(value)

    def do_cancelled(self, request):
        return request.cancelled

    def do_pid(self, request):
        return os.getpid()

    def do_label(self, request):
        return self.options.label

    def do_who(self, request):
        return [request.session.uid, request.session.pid, request.operation]

    def do_count(self, request):
        request.session.state["count"] += 1
        return request.session.state["count"]

    def do_state(self, request):
        return request.session.state

    def do_gate(self, request, gate, then=None):
        """Answers with `then` as it is when the gate opens."""
        wait_at(gate)
        return then

    def do_gate_then(self, request, gate, how):
        wait_at(gate)
        misbehave(how)

    def do_misbehave(self, request, how):
        misbehave(how)

    def do_fail(self, request, message, code):
        raise PluginError(message, code)

    def do_fill(self, request, length, byte):
        result = request.alloc(length)
        result.array()[:] = byte
        return Response(result)

    def do_file_of(self, request, array):
        """The inode behind an array, which shows whether it was copied on the way."""
        return inode_of(array)

    def do_keep(self, request):
        self.kept.append(request.msg)

    def do_use_kept(self, request):
        return bytes(self.kept.pop())

    def do_free_input(self, request):
        request.msg.free()

    def do_leak(self, request, length):
        self.kept.append(bytearray(b"x" * length))
        return os.getpid()

    def do_leak_shared(self, request, length):
        self.kept.append(mmap.mmap(-1, length, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        return os.getpid()

    def do_leak_files(self, request, count):
        self.kept += [os.dup(0) for _ in range(count)]
        return os.getpid()

    def do_burn(self, request, seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass

    def do_record(self, request, name):
        self.order.append(name)

    def do_recorded(self, request):
        order, self.order = self.order, []
        return order

    def do_spawn(self, request):
        self.kept.append(subprocess.Popen(["sleep", "600"]))
        return self.kept[-1].pid

    def do_scheduling(self, request):
        return [sorted(os.sched_getaffinity(0)), os.nice(0)]


def inode_of(array):
    address = array.__array_interface__["data"][0]
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return int(line.split()[4])
    raise AssertionError


@plugin_interface_impl(name="rig", version=0, api="1.0", algorithm_type=7)
class OldRig(Rig):
    pass


@plugin_interface_impl(name="stateful", version=1, api="1.0")
class Stateful(Rig):
    stateless = False

    def reset(self, session):
        session.state["count"] = 0


@plugin_interface_impl(name="unresettable", version=1, api="1.0")
class Unresettable(Rig):
    stateless = False


@plugin_interface_impl(name="threaded", version=1, api="1.0", algorithm_type=8)
class Threaded(Rig):
    sync_process = Plugin.sync_process

    def async_process(self, request, callback):
        def work():
            try:
                callback(self.answer(request))
            except Exception as error:
                callback(error)

        verb = decode(request.msg)[0]
        if verb == "twice":
            callback(Response(request.encode("first")))
            callback(Response(request.encode("second")))
        elif verb == "raise_at_once":
            raise ValueError("at once")
        elif verb != "never":
            threading.Thread(target=work).start()
