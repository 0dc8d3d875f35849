"""The two clients that the table runs against, behind one interface.

`obey` takes what the caller does, and `tell` a message of the service. `listen` lets the client run
until it has nothing to do, and returns the messages that it sent. `calls` then has each call's
return code, which is None until it has ended, and whether its input is lent.
"""

import math
import socket
import subprocess
from contextlib import ExitStack, suppress

from msgspec.msgpack import Decoder

from inferd.ipc import errors, packets
from inferd.ipc import messages as m
from inferd.ipc.datainfo import spans_of
from inferd.ipc.segment import Segment
from inferd.sdk._client import call as do
from inferd.sdk._client.call import Call
from inferd.sdk._client.state import SessionRules
from tests.support import c

HANG_UP = "hang up"
HURRY = 1000  # seconds that a hurried call may take, or a stream's chunk


class Rules:
    """`SessionRules`, with the least that stands for a driver."""

    waiting = False

    def __init__(self, latest_only):
        self._rules = SessionRules("engine", spans_of(b""), latest_only)
        self._now, self._question = 0, 0
        self._calls, self._codes, self._lent, self._left = {}, {}, set(), []
        self._rules.start(Call(next(self._rules.ids), None, 0, (), (), math.inf, math.inf))

    @property
    def calls(self):
        return {name: (self._codes.get(x), x in self._lent) for name, x in self._calls.items()}

    def obey(self, verb, name):
        if verb == "cancel":
            if not self._calls[name].ended:
                self._rules.withdraw(self._calls[name])
            return
        forms = {"set": (m.Op.SET_OPTION, name), "close": (m.Op.RELEASE, 0)}
        forms["stream"] = m.Op.STREAM, ord(name[0])
        op, option = forms.get(verb, (m.Op.PROCESS, ord(name[0])))
        timeout, data = HURRY if verb in ("hurry", "stream") else math.inf, spans_of(b"")
        call = Call(next(self._rules.ids), op, option, data, data, timeout, self._now + timeout)
        self._calls[name] = call
        if op in (m.Op.PROCESS, m.Op.STREAM):
            self._lent.add(call)
        (self._rules.close if verb == "close" else self._rules.start)(call)

    def pass_time(self, seconds):
        self._now += seconds
        self._rules.on_time(self._now)

    def tell(self, message):
        match message:
            case m.Opened():
                self._rules.on_opened(message)
            case m.Refused():
                self._rules.on_failure(message.failure.exception())
            case m.Reply(id, _, failure):
                self._rules.on_reply(id, failure.exception() if failure else b"")
            case m.Chunk(id, [chunk]):
                self._rules.on_chunk(id, chunk, self._now)
            case m.Bye(reason):
                self._rules.on_bye(reason)
            case m.Lost(died=True):
                self._rules.on_worker_dead(message.cause, message.running_call)
            case m.Lost():
                self._rules.on_failure(errors.ProtocolError(message.cause))

    def end_server(self):
        self._rules.on_server_dead(errors.ServiceDead("the server has died"))

    def close_old_links(self):
        self._lent.difference_update(self._left)

    def listen(self):
        sent = []
        while self._rules.actions:
            match self._rules.actions.popleft():
                case do.Open():
                    self._question += 1
                    sent.append(m.Open(self._question, "engine", "lane"))
                case do.Send(call, superseded):
                    head = call.id, call.op, call.deadline, call.option
                    sent.append(m.Call(*head, [b""], [], superseded))
                case do.Deliver(call, number):
                    self._rules.on_taken(call.id, number, self._now)
                case do.Credit(call, taken):
                    sent.append(m.Credit(call.id, taken))
                case do.Cancel(call):
                    sent.append(m.Cancel(call.id, call.ended))
                case do.HangUp(calls):
                    self._left += calls
                    sent.append(HANG_UP)
                case do.Return(call):
                    self._lent.discard(call)
                case do.End(call, outcome):
                    assert call not in self._codes
                    self._codes[call] = getattr(outcome, "code", 0)
        return sent


class Library(ExitStack):
    """libaie in puppet.c, on real sockets. While it is `waiting` in a call, no callback runs."""

    def __init__(self, program, folder, latest_only):
        super().__init__()
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(str(folder / "server.sock"))
        self._listener.listen()
        self._listener.setblocking(False)
        self._lifeline = self._link = None
        self._old_links, self._segments = [], {}
        command = [*program, "obey", folder, str(int(latest_only))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._puppet = subprocess.Popen(command, text=True, env=c.ENVIRONMENT, **pipes)
        self.enter_context(self._puppet)
        self.callback(self._puppet.kill)
        self._read_report()

    def obey(self, verb, name="-", seconds=1):
        print(verb, name, seconds, file=self._puppet.stdin, flush=True)
        self._read_report()

    def quit(self):
        """The sanitizers then look for leaks."""
        self._puppet.communicate("quit - 0\n")
        assert self._puppet.returncode == 0

    def pass_time(self, seconds):
        self.obey("serve", seconds=seconds)

    def tell(self, message):
        if isinstance(message, m.Opened):
            self._link, theirs = map(self.enter_context, packets.pair())
            self._segments = {}
            with theirs:
                packets.send(self._lifeline, m.pack(message), [theirs.fileno()])
            return
        if isinstance(message, m.Lost) and message.died:
            self._link.shutdown(socket.SHUT_WR)
        on_link = isinstance(message, m.FromWorker)
        packets.send(self._link if on_link else self._lifeline, m.pack(message))

    def end_server(self):
        self._lifeline.close()
        self._lifeline = None

    def close_old_links(self):
        while self._old_links:
            self._old_links.pop().close()

    def listen(self):
        self.obey("serve")
        with suppress(BlockingIOError):
            self._lifeline = self.enter_context(self._listener.accept()[0])
            assert self._lifeline.recv(100) == m.pack(m.Hello(m.PROTOCOL))
            self.tell(m.Welcome(1))
            self.obey("serve")
        sent = []
        with suppress(BlockingIOError):
            while self._link:
                sent += self._read_link()
        with suppress(BlockingIOError):
            while self._lifeline:
                sent.append(Decoder(m.ToServer).decode(packets.receive(self._lifeline)[0]))
        return sent

    def _read_link(self):
        data, fds = packets.receive(self._link)
        if not data:
            self._old_links.append(self._link)
            self._link = None
            return [HANG_UP]
        message = Decoder(m.ToWorker | m.Share).decode(data)
        if isinstance(message, m.Share):
            assert message.segment not in self._segments
            self._segments[message.segment] = Segment.adopt(*fds, message.size).size
            return []
        for part in getattr(message, "payload", ()):
            assert type(part) is bytes or part.offset + part.length <= self._segments[part.segment]
        return [message]

    def _read_report(self):
        state, *records = self._puppet.stdout.readline().split()
        self.waiting, self.calls = state == "waiting", {}
        for name, code, lent in (record.split(":") for record in records):
            self.calls[name] = (None if code == "1" else int(code), lent == "1")
