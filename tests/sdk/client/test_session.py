import asyncio
import concurrent.futures
import gc
import os
import threading
from queue import SimpleQueue

import numpy as np
import pytest

from inferd import sdk
from inferd.sdk import (
    Client,
    Closed,
    DeadlineExceeded,
    EngineNotFound,
    InvalidInput,
    PluginError,
    QueueFull,
    RetCode,
    Service,
    Superseded,
)
from tests.support import wait_until
from tests.support.rig import answer, config, engine_status, submit, wait_delivered


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("journal") / "journal"


@pytest.fixture(scope="module")
def service(journal):
    engines = {
        "rig": {"options": {"journal": journal}},
        "old": {"version": 0},
        "threaded": {"plugin": "threaded"},
        "probe": {"plugin": "probe", "max_in_flight": 500},
        "lane-only": {"channels": ["lane"]},
    }
    with Service(config=config(**engines)) as service:
        yield service


@pytest.fixture
def session(client, channel):
    with client.prepare("rig", channel=channel) as session:
        yield session


@pytest.fixture(params=["rig", "threaded"])
def either(client, channel, request):
    with client.prepare(request.param, channel=channel) as session:
        yield session


def test_infer_gives_one_value_or_a_tuple(either):
    array = np.arange(6, dtype=">i2").reshape(2, 3)
    got = either.infer("echo", array)
    assert (got.dtype, got.tolist(), got.ctypes.data % 64) == (array.dtype, array.tolist(), 0)
    assert either.infer("echo", 1, "two", {"three": None}) == (1, "two", {"three": None})


def test_a_plugins_exception_fails_one_call_and_the_worker_lives(either):
    pid = either.infer("pid")
    with pytest.raises(PluginError, match="RuntimeError: told to fail") as caught:
        either.infer("misbehave", "raise")
    assert (caught.value.code, caught.value.origin) == (1700, "RuntimeError")
    with pytest.raises(PluginError, match=r"^é+$") as caught:
        either.infer("fail", "é" * 100_000, 42)
    assert caught.value.code == 42
    assert either.infer("pid") == pid


def test_an_asynchronous_plugin_answers_in_any_order_and_once(client, channel, gate):
    with client.prepare("threaded", channel=channel) as session:
        slow = gate.hold(session, "slow")
        assert session.infer("twice") == "first"
        with pytest.raises(PluginError, match="at once"):
            session.infer("raise_at_once")
        gate.open()
        assert answer(slow) == "slow"


def test_state_and_options_belong_to_one_session(client, channel):
    with client.prepare("rig", b"one", channel=channel) as one, client.prepare("rig") as two:
        assert (one.prepared, two.prepared) == (b"prepared one", b"prepared ")
        assert [one.infer("count"), one.infer("count"), two.infer("count")] == [1, 2, 1]
        one.set_option(5, b"x" * 50_000)
        with one.get_option(5) as set_here, two.get_option(5, b"unset") as not_here:
            assert (bytes(set_here), bytes(not_here)) == (b"x" * 50_000, b"unset")
        with pytest.raises(PluginError, match="no such thing"):
            one.set_option("refused")


def test_the_plugin_knows_who_calls(session):
    assert answer(submit(session, "who", operation=9)) == [os.getuid(), os.getpid(), 9]


def test_release_runs_once_for_each_prepared_session(client, channel, journal):
    wait_until(lambda: engine_status(client, "rig")["sessions"] == 0)
    journal.write_text("")
    with pytest.raises(PluginError, match="told to fail"):
        client.prepare("rig", b"raise", channel=channel)
    first, second = client.prepare("rig", channel=channel), client.prepare("rig", channel=channel)
    first.close(b"bye")
    first.close()
    with pytest.raises(PluginError, match="told to fail"):
        second.close(b"raise")
    wait_until(lambda: engine_status(client, "rig")["sessions"] == 0)
    me = os.getpid()
    assert journal.read_text() == f"release {me} b'bye' False\nrelease {me} b'raise' True\n"
    with pytest.raises(Closed):
        first.infer("pid")


def test_closing_lets_calls_in_flight_finish(either):
    futures = [submit(either, "echo", index) for index in range(20)]
    either.close()
    assert list(map(answer, futures)) == list(range(20))


def test_a_forgotten_session_answers_and_then_closes_with_a_warning(client):
    with pytest.warns(ResourceWarning, match="never closed"):
        assert answer(submit(client.prepare("old"), "echo", 1)) == 1
        wait_until(lambda: gc.collect() is None or not engine_status(client, "old")["sessions"])


def test_a_call_past_its_deadline_never_starts(session, gate):
    held = gate.hold(session)
    with pytest.raises(DeadlineExceeded, match=r"'rig' did not answer in 0\.05 s"):
        session.infer("count", timeout=0.05)
    with pytest.raises(DeadlineExceeded):
        submit(session, "count", timeout=0.05).result()
    gate.open()
    answer(held)
    assert session.infer("count") == 1


def test_calls_have_a_deadline_by_default(service, gate):
    with Client(service.dir, timeout=0.05) as client, client.prepare("rig", timeout=30) as session:
        with pytest.raises(DeadlineExceeded):
            session.infer("gate", gate.path)
        gate.open()


def test_a_cancelled_call_never_starts(session, gate):
    held, cancelled = gate.hold(session), submit(session, "count")
    assert cancelled.cancel()
    assert concurrent.futures.wait([cancelled], timeout=0).done
    wait_delivered(session.client, "rig")
    gate.open()
    answer(held)
    assert session.infer("count") == 1


def test_calls_in_flight_are_bounded(session, gate):
    futures = [gate.hold(session), *[submit(session, "echo", None) for _ in range(63)]]
    with pytest.raises(QueueFull, match=r"64 calls in flight.*max_in_flight"):
        session.infer("pid")
    gate.open()
    assert list(map(answer, futures)) == [None] * 64


def test_bursts_beyond_the_socket_buffers_all_arrive(client, channel):
    with client.prepare("probe", channel=channel) as session:
        for _ in range(3):
            sent = [os.urandom(4096) for _ in range(500)]
            futures = [session.submit(each, operation=1) for each in sent]
            for future, expected in zip(futures, sent, strict=True):
                with future.result() as result:
                    assert bytes(result) == expected


def test_latest_only_keeps_the_newest_frame(client, channel, gate):
    with client.prepare("rig", channel=channel, latest_only=True) as camera:
        held, frames = gate.hold(camera), [submit(camera, "echo", index) for index in range(5)]
        wait_delivered(client, "rig")
        gate.open()
        answer(held)
        assert answer(frames[-1]) == 4
        for frame in frames[:-1]:
            assert isinstance(frame.exception(), Superseded)
            assert frame.exception().code == RetCode.SUPERSEDED


def test_priority_goes_first_and_equals_take_turns(client, gate):
    names = {"a": 0, "b": 0, "low": -1, "high": 1}
    sessions = {n: client.prepare("rig", channel="lane", priority=p) for n, p in names.items()}
    with client.prepare("rig") as blocker:
        futures = [gate.hold(blocker)]
        futures += [submit(each, "record", n) for n, each in sessions.items() for _ in range(3)]
        gate.open()
        for future in futures:
            answer(future)
        order = blocker.infer("recorded")
    assert (order[:3], order[9:]) == (["high"] * 3, ["low"] * 3)
    assert order[3:9] in (["a", "b"] * 3, ["b", "a"] * 3)


def test_threads_share_a_client_and_its_sessions(either):
    def work(thread):
        for index in range(60):
            mine = np.full(1 + index * 50, thread * 1000 + index)
            got = either.infer("echo", mine) if index % 3 else answer(submit(either, "echo", mine))
            np.testing.assert_array_equal(got, mine)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_waiting_caller_does_not_hold_up_other_threads(client, channel, gate):
    with (
        client.prepare("threaded", channel=channel) as session,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        waiting = pool.submit(session.infer, "gate", gate.path, "done")
        gate.wait_reached()
        assert session.infer("echo", "meanwhile") == "meanwhile"
        gate.open()
        assert waiting.result() == "done"


def test_a_futures_callback_has_its_own_thread_and_may_call_back_in(session, gate):
    seen = SimpleQueue()

    def on_done(future):
        nested = answer(submit(session, "echo", answer(future)))
        seen.put((threading.current_thread().name, nested))
        raise RuntimeError("which harms nothing")

    gate.hold(session, "value").add_done_callback(on_done)
    gate.open()
    assert seen.get(timeout=30) == ("inferd-callbacks", "value")
    assert session.infer("echo", 1) == 1


def test_asyncio_calls_run_together_and_can_be_cancelled(session, gate):
    async def main():
        held = asyncio.create_task(session.infer_async("gate", gate.path, np.zeros(9999)))
        await asyncio.to_thread(gate.wait_reached)
        held.cancel()
        gate.open()
        with pytest.raises(PluginError):
            await session.infer_async("misbehave", "raise")
        return await asyncio.gather(*(session.infer_async("echo", index) for index in range(30)))

    assert asyncio.run(main()) == list(range(30))
    wait_until(lambda: gc.collect() is None or not session.client.buffers())


def test_an_engine_is_found_by_algorithm_type_and_version(client):
    for version, name in ((1, "rig"), (0, "old")):
        with client.prepare((7, version)) as session:
            assert (session.engine, session.info.version) == (name, version)
    for wanted, code in (((7, 2), RetCode.ENGINE_NOT_EXIST), ((66, 1), 1003)):
        with pytest.raises(EngineNotFound) as caught:
            client.prepare(wanted)
        assert caught.value.code == code


@pytest.mark.parametrize(
    ("engine", "how", "error", "text"),
    [
        ("prob", {}, EngineNotFound, "did you mean 'probe'"),
        ("lane-only", {}, InvalidInput, "only the channel 'lane'"),
        ("rig", {"channel": "tcp"}, InvalidInput, "bad channel.*tcp"),
        ("rig", {"priority": 101}, InvalidInput, "bad priority"),
        ("rig", {"timeout": -1}, InvalidInput, "timeout"),
        ("rig", {"data": "text"}, InvalidInput, "not str"),
        ("x" * 300, {}, InvalidInput, "bad engine"),
        (None, {}, InvalidInput, "bad engine"),
    ],
    ids=lambda each: str(each)[:16],
)
def test_a_bad_prepare_says_why_and_leaves_the_client_working(client, engine, how, error, text):
    with pytest.raises(error, match=text):
        client.prepare(engine, **how)
    assert client.status()["server"]["restarts"] == 0


def test_the_public_names_are_all_there():
    errors = [each for each in sdk.InferdError.__subclasses__() if ".ipc." in each.__module__]
    assert {each.__name__ for each in errors} <= set(sdk.__all__)
    assert all(hasattr(sdk, name) for name in sdk.__all__)


@pytest.mark.parametrize("engine", [(2**70, 0), "\udc80"], ids=["number", "name"])
def test_an_engine_that_no_message_can_name_is_refused(client, engine):
    with pytest.raises(InvalidInput, match="bad engine"):
        client.prepare(engine, timeout=5)


def test_a_wrong_argument_costs_no_session_its_state(client):
    with client.prepare("rig", channel="lane") as session:
        assert session.infer("count") == 1
        with pytest.raises(InvalidInput, match="integer, not NoneType"):
            session.process(b"", operation=None)
        for name, value in [("check_only", 1), ("force", None), ("engines", ["\udc80"])]:
            with pytest.raises(InvalidInput, match=f"bad {name[:6]}.* for reload"):
                client.reload(timeout=5, **{name: value})
        for ask, timeout in [(client.status, -1), (client.reload, float("nan"))]:
            with pytest.raises(InvalidInput, match="a timeout is a number"):
                ask(timeout=timeout)
        assert session.infer("count") == 2


def test_names_and_numbers_may_come_from_an_array(client):
    name = np.array(["rig"])[0]
    with client.prepare(name, channel="lane", priority=np.int8(3)) as session:
        session.set_option(name, b"set", timeout=5)
        with session.get_option("rig") as option:
            assert bytes(option) == b"set"


def test_a_result_that_is_not_bytes_is_the_plugins_error(client):
    with client.prepare("rig") as session, pytest.raises(PluginError, match=r"request\.encode"):
        session.infer("unencoded", "text")
