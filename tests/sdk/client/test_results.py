"""Results are the caller's to write to, and what it keeps holds little else."""

import numpy as np
import pytest

from inferd.ipc import overlay
from inferd.sdk import Client, Service, decode, encode
from tests.support import onnx
from tests.support.rig import config, script
from tests.support.rigs.rig import inode_of

WORDS = ["a", "é" * 20_000, *map(str, range(998))]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    text = "g (string[N, M] x) => (string[N, M] y) { y = Identity(x) }"
    model = onnx.save(tmp_path_factory.mktemp("models") / "words.onnx", text)
    engines = config(rig={}, other={}, words={"plugin": "model", "model": model})
    with Service(config=engines) as service:
        yield service


@pytest.fixture
def session(client):
    with client.prepare("rig", channel="lane") as session:
        yield session


@pytest.mark.parametrize("size", [1, 100, 700, 100_000])
def test_writing_to_a_result_changes_no_other(session, size):
    kept = {}
    for number in range(12):  # neighbours share pages, and freed places come again
        result = session.infer(np.full(size, number))
        assert (result == number).all()
        if number % 3:
            result *= -1
        if number % 4 == 0:
            kept[number] = result
        del result
    assert all((each == (-n if n % 3 else n)).all() for n, each in kept.items())


@pytest.mark.parametrize("length", [10, 100_000])
def test_a_buffer_from_any_call_can_be_written(session, length):
    request = encode("fill", length, 1)
    for call in (session.process, lambda data: session.submit(data).result()):
        with call(request) as result:
            result.data[0] = 2
            result.array()[1] = 3
            assert bytes(result)[:3] == b"\2\3\1"


def test_a_result_is_sent_on_as_it_is_now(client, session):
    with client.prepare("other", channel="lane") as other:
        result = session.infer(np.zeros(50_000))
        assert result.sum() == 0
        assert other.infer("file_of", result) == inode_of(result)
        with client.encode("echo", result) as earlier:
            result[-1] = 5
            assert other.infer("echo", result).sum() == 5
            with other.process(earlier) as answer:
                assert decode(answer)[0].sum() == 5


def test_results_are_right_if_the_kernel_hides_what_was_written(session, monkeypatch):
    def refuse(*arguments, **named):
        raise PermissionError

    monkeypatch.setattr(overlay, "open", refuse, raising=False)
    for number in range(4):
        result = session.infer(np.full(100_000, number))
        result += 1
        assert (session.infer("echo", result) == number + 1).all()
        del result


def test_results_past_the_limit_on_mappings_are_copies(session, monkeypatch):
    monkeypatch.setattr(overlay, "_MOST", 0)
    results = [session.infer(np.full(5000, number)) for number in range(4)]
    results[0] += 9
    assert [each[-1] for each in results] == [9, 1, 2, 3]


def test_a_parent_and_its_child_see_their_own_writes(service):
    code = """
import numpy as np
with Client(dir) as client, client.prepare("rig", channel="lane") as session:
    results = [session.infer(np.ones(size)) for size in (9, 9999)]
    readable, writable = os.pipe()
    child = os.fork()
    if not child:
        os.read(readable, 1)
    for each in results:
        each[0] += 10 if child else 20
    if child:
        os.write(writable, b"x")
        os.waitpid(child, 0)
    print(*[int(each[0]) for each in results])
    if not child:
        os._exit(0)
"""
    with script(code, service.dir) as parent:
        assert parent.stdout.read() == "21 21\n11 11\n"


def test_a_client_that_forks_for_each_frame_holds_little_more_than_it_keeps(service):
    code = """
kept = []
with Client(dir, quota=2 * 10 * 2**17) as client, client.prepare("rig", channel="lane") as session:
    for number in range(80):
        frame = client.empty(2**17, "uint8")
        frame[:] = number
        result = session.infer("echo", frame)
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        kept += [(frame, result)] * (number % 8 == 0)
        del frame, result
        client.status()  # by when frees have been sent
    held = client.status()["buffers"]["reserved"]
    print([int(each[-1]) for _, each in kept] == [*range(0, 80, 8)], held < 2 * 10 * 2**17)
"""
    with script(code, service.dir) as parent:
        assert parent.stdout.read() == "True True\n"


def test_one_long_string_pads_no_other(service):
    words = np.array(WORDS, object).reshape(2, -1)
    with Client(service.dir, quota=2**20) as client, client.prepare("words") as session:
        np.testing.assert_array_equal(session.infer(words), words, strict=True)
        with session.process(encode(words)) as result:
            assert result.length < 50_000
        assert session.infer([["a", "bc"]]).dtype == "U2"


def test_a_client_that_does_not_ask_gets_padded_strings(client, monkeypatch):
    def as_an_older_client(question):
        client._connection._peer.send(question)

    monkeypatch.setattr(client._connection, "_send", as_an_older_client)
    with client.prepare("words") as session:
        answer = session.infer([WORDS[:20]])
    np.testing.assert_array_equal(answer, np.array([WORDS[:20]]), strict=True)
