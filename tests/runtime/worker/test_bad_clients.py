"""Clients that break the rules or reach a limit, beside one that must not notice."""

import fcntl
import os
import socket
import time
from contextlib import ExitStack, contextmanager

import pytest
import zmq
from msgspec.msgpack import Decoder

from inferd.ipc import messages as m
from inferd.ipc.segment import Segment
from inferd.sdk import Client, LimitExceeded, Service, encode
from tests.support import wait_until
from tests.support.rig import config, engine_status

from_server, from_worker = Decoder(m.FromServer), Decoder(m.FromWorker | m.Share)


@pytest.fixture(scope="module")
def service():
    limits = {"client_memory": "4 MiB", "shared_memory": "7 MiB"}
    with Service(config=config(limits, rig={"plugin": "stateful"})) as service:
        yield service


@pytest.fixture
def bystander(service):
    """Its state shows that neither the worker nor the server was replaced."""
    with Client(service.dir) as client, client.prepare("rig") as session:
        assert session.infer("count") == 1
        yield session
        assert session.infer("count") == 2
        wait_until(lambda: engine_status(client, "rig")["sessions"] == 1)


@contextmanager
def lifeline(service, protocol=m.PROTOCOL):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(str(service.dir / "server.sock"))
        sock.send(m.pack(m.Hello(protocol)))
        yield sock


class Raw:
    """A session that says whatever it is told to."""

    def __init__(self, service, channel, stack):
        self.server = stack.enter_context(lifeline(service))
        self.server.send(m.pack(m.Open(1, "rig", channel)))
        self.server.recv(999)
        data, (fd,), _, _ = socket.recv_fds(self.server, 9999, 1)
        self.opened = from_server.decode(data)
        self.link = self.channel = stack.enter_context(socket.socket(fileno=fd))
        if channel == "zmq":
            self.channel = stack.enter_context(
                stack.enter_context(zmq.Context()).socket(zmq.DEALER)
            )
            self.channel.routing_id, self.channel.linger = self.opened.token, 0
            self.channel.connect(f"ipc://{self.opened.address}")
        assert self.call([b""], m.Op.PREPARE).failure is None

    def send(self, payload, op=m.Op.PROCESS):
        self.channel.send(m.pack(m.Call(1, op, time.monotonic() + 60, 0, payload, [])))

    def call(self, payload, op=m.Op.PROCESS):
        self.send(payload, op)
        while not isinstance(reply := from_worker.decode(self.channel.recv(*self.size)), m.Reply):
            pass
        return reply

    @property
    def size(self):
        return [99999] if self.channel is self.link else []

    def share(self, fd, size, segment=1):
        socket.send_fds(self.link, [m.pack(m.Share(segment, size))], [fd])

    def why_dropped(self):
        while not isinstance(lost := from_server.decode(self.server.recv(9999)), m.Lost):
            pass
        assert not lost.died
        return lost.cause


@pytest.fixture
def raw(service, bystander, channel):
    with ExitStack() as stack:
        yield Raw(service, channel, stack)


@pytest.mark.parametrize("data", [b"\xc1", b"\x91\x63", m.pack(m.Reply(1, [])), b"\x91" * 30_000])
def test_a_malformed_message_ends_that_session(raw, data):
    raw.channel.send(data)
    assert "malformed" in raw.why_dropped()


def test_an_oversized_or_multipart_message_ends_that_session(raw):
    if raw.channel is raw.link:
        raw.link.send(bytes(m.MAX_MESSAGE + 1))
        assert str(m.MAX_MESSAGE) in raw.why_dropped()
    else:
        raw.channel.send_multipart([b"\x92\x03\x01"] * 50)
        assert "malformed" in raw.why_dropped()


def test_a_plugin_that_asks_for_a_cancel_takes_no_extra_frame_for_a_message(service, bystander):
    with ExitStack() as stack:
        raw = Raw(service, "zmq", stack)
        raw.server.settimeout(10)
        call = m.Call(2, m.Op.PROCESS, time.monotonic() + 60, 0, [encode("cancelled")], [])
        raw.channel.send_multipart([m.pack(call), b"extra"])
        assert "malformed" in raw.why_dropped()


def test_a_range_outside_its_segment_fails_that_call(raw):
    segment, request = Segment.create(4096), encode("echo", 5)
    segment.memory[: len(request)] = request
    raw.share(segment.fd, 4096)
    for offset, length in ((4096, 1), (1, 4096), (2**63 - 1, 2**63 - 1)):
        assert "outside" in raw.call([m.Ref(1, offset, length)]).failure.message
    assert raw.call([m.Ref(1, 0, len(request))]).payload == [encode(5)]


@pytest.mark.parametrize("kind", ["pipe", "file", "unsealed", "sparse", "short"])
def test_a_descriptor_of_the_wrong_kind_ends_that_session(raw, tmp_path, kind):
    if kind == "pipe":
        fd, other = os.pipe()
        os.close(other)
    elif kind == "file":
        fd = os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)
    else:
        fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    if kind != "pipe":
        os.ftruncate(fd, 4096 if kind == "short" else 8192)
    if kind in ("sparse", "short"):
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, 0x17)
    raw.share(fd, 8192)
    os.close(fd)
    assert "a shared segment" in raw.why_dropped()


def test_a_client_can_neither_name_nor_free_anothers_buffers(service, raw, bystander, channel):
    with bystander.process(encode("fill", 99_999, 3)) as theirs, ExitStack() as stack:
        raw.channel.send(m.pack(m.Tidy([1], [])))
        assert "not this session's to free" in raw.why_dropped()
        second = Raw(service, channel, stack)
        second.send([m.Ref(theirs.spans()[0][0].segment.id, 0, 10)])
        assert "was not shared" in second.why_dropped()
        bystander.process(encode("fill", 99_999, 4)).free()
        assert (theirs.array() == 3).all()


def test_a_message_with_an_unknown_token_runs_nothing(service, bystander):
    with ExitStack() as stack:
        raw = Raw(service, "zmq", stack)
        with raw.channel.context.socket(zmq.DEALER) as stranger:
            stranger.connect(f"ipc://{raw.opened.address}")
            fatal = [encode("misbehave", "kill")]
            stranger.send(m.pack(m.Call(1, m.Op.PROCESS, time.monotonic() + 60, 0, fatal, [])))
        assert raw.call([encode("count")]).payload == [encode(1)]


def test_a_client_that_stops_reading_is_dropped_and_told(raw):
    raw.server.setblocking(False)
    request = [encode("echo", b"x" * 4000)]

    def dropped():
        try:
            for _ in range(50):
                raw.send(request)
        except ConnectionError:
            pass
        try:
            return raw.why_dropped()
        except BlockingIOError:
            return None

    assert "does not read its replies" in wait_until(dropped)


def test_segments_of_one_client_are_bounded(raw):
    segment = Segment.create(4096)
    with pytest.raises(ConnectionError):
        for number in range(10_000):
            raw.share(segment.fd, 4096, number)
    assert "at most 2048 segments" in raw.why_dropped()


def test_a_client_that_never_frees_harms_only_itself(service, bystander):
    request = encode("fill", 2**20, 1)
    with ExitStack() as stack:

        def hoard():
            session = stack.enter_context(Client(service.dir)).prepare("rig")
            stack.enter_context(session)
            while True:
                stack.enter_context(session.process(request))

        with pytest.raises(LimitExceeded, match=r"this client's results hold .*client_memory"):
            hoard()
        bystander.process(request).free()
        with pytest.raises(LimitExceeded, match="shared_memory"):
            hoard()


@pytest.mark.parametrize(
    ("protocol", "message", "reason"),
    [
        (99, None, "the client speaks protocol 99 and the service 1"),
        (m.PROTOCOL, b"junk", "malformed"),
        (m.PROTOCOL, m.pack(m.Hello(1)), "once"),
        (m.PROTOCOL, bytes(m.MAX_MESSAGE + 1), "longer than the limit"),
    ],
    ids=["version", "junk", "hello", "long"],
)
def test_the_server_ends_a_bad_connection_and_says_why(
    service, bystander, protocol, message, reason
):
    with lifeline(service, protocol) as sock:
        if message:
            sock.send(message)
        *_, last = iter(lambda: sock.recv(9999), b"")
    assert reason in from_server.decode(last).failure.message


def test_each_count_has_a_limit_that_is_named():
    limits = {"max_clients": 2, "max_client_sessions": 2, "max_sessions": 3, "max_workers": 1}
    with (
        Service(config=config(limits, rig={}, other={})) as service,
        Client(service.dir) as first,
        Client(service.dir) as second,
    ):
        sessions = [first.prepare("rig"), first.prepare("rig")]
        with pytest.raises(LimitExceeded, match="max_client_sessions"):
            first.prepare("rig")
        with pytest.raises(LimitExceeded, match="max_workers"):
            second.prepare("other")
        sessions.append(second.prepare("rig"))
        with pytest.raises(LimitExceeded, match="max_sessions"):
            second.prepare("rig")
        with Client(service.dir) as third, pytest.raises(LimitExceeded, match="max_clients"):
            third.prepare("rig")
        assert [each.infer("echo", 1) for each in sessions] == [1, 1, 1]
