import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from inferd.sdk import PluginError, Service
from tests.support.rig import config, script


@pytest.fixture(scope="module")
def service():
    with Service(config=config(stateful={"plugin": "stateful", "max_in_flight": 4})) as service:
        yield service


def points_tried(*arguments):
    command = [sys.executable, "-P", Path(__file__).with_name("interrupting.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@pytest.mark.parametrize("kind", ["small", "large", "growing", "process", "submit", "option"])
def test_a_session_simply_works_after_an_interrupt_at_any_point(service, channel, kind):
    assert points_tried("interrupt_everywhere", service.dir, channel, kind) > 30


@pytest.mark.parametrize("kind", ["small", "process", "submit"])
def test_a_handler_can_close_the_client_at_any_point(service, channel, kind):
    assert points_tried("close_everywhere", service.dir, channel, kind) > 30


@pytest.mark.parametrize("kind", ["small", "submit"])
def test_a_call_from_a_handler_ends_at_any_point(service, kind):
    assert points_tried("call_everywhere", service.dir, "lane", kind) > 30


def test_a_handler_can_close_the_client_while_a_free_wakes_its_thread(service):
    code = """
import signal, time

def profile(frame, event, function):
    if event == "c_return" and function is os.eventfd_write:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGUSR1)

client = Client(dir)
signal.signal(signal.SIGUSR1, lambda *_: print(client.close()))
signal.alarm(20)
buffer = client.alloc(1)
client.status()  # by when its ticker has started
while client._connection.ticker.running:
    time.sleep(0.01)
sys.setprofile(profile)
buffer.free()
"""
    with script(code, service.dir) as caller:
        assert (caller.stdout.read(), caller.wait()) == ("None\n", 0)


def test_a_handler_may_use_the_client_but_not_wait_for_the_session_that_it_interrupted(
    service, gate
):
    code = """
import signal

def handler(*_):
    print(other.infer("count"), len(client.status()["clients"]))
    futures.append(session.submit(encode("count")))
    try:
        session.infer("count")
    except InferdError as error:
        print(error)

futures = []
signal.signal(signal.SIGUSR1, handler)
with Client(dir) as client, Client(sys.argv[3]) as elsewhere:
    session, other = client.prepare("stateful"), elsewhere.prepare("stateful")
    session.infer("pid")
    session.infer("gate", sys.argv[2])
    with futures[0].result() as result:
        print(*decode(result))
"""
    with (
        Service(config=config(stateful={"plugin": "stateful"})) as second,
        script(code, service.dir, gate.path, second.dir) as caller,
    ):
        gate.wait_reached()
        caller.send_signal(signal.SIGUSR1)
        assert caller.stdout.readline() == "1 1\n"
        assert "cannot wait for the session" in caller.stdout.readline()
        gate.open()
        assert caller.stdout.read() == "1\n"


def test_closing_in_the_callback_of_an_ordinary_future_waits_for_the_plugins_error(client):
    session, future, errors = client.prepare("stateful"), Future(), []

    def close(_):
        with pytest.raises(PluginError) as caught:
            session.close(b"raise")
        errors.append(str(caught.value))

    future.add_done_callback(close)
    future.set_result(None)
    assert len(errors) == 1 and "told to fail" in errors[0]


def test_waiting_for_futures_works_after_an_interrupt_has_left_one_locked(service, gate):
    code = """
from concurrent.futures import wait

def interrupt(frame, event, function):
    if event == "c_return" and function.__name__ == "acquire":
        raise KeyboardInterrupt

with Client(dir) as client, client.prepare("stateful", channel="lane") as session:
    locked = session.submit(encode("gate", sys.argv[2]))
    try:
        sys.setprofile(interrupt)
        wait([locked])
    except KeyboardInterrupt:
        print("interrupted")
    later = session.submit(encode("count"))
    print(len(wait([later], 20).done), *decode(bytes(later.result())), locked.exception())
"""
    with script(code, service.dir, gate.path) as caller:
        assert caller.stdout.readline() == "interrupted\n"
        gate.open()
        assert caller.stdout.read() == "1 1 None\n"
