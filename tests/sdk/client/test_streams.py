import asyncio
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from inferd.ipc.window import MAX_BYTES, MAX_CHUNKS
from inferd.sdk import (
    Cancelled,
    Client,
    Closed,
    DeadlineExceeded,
    EngineNotFound,
    InvalidInput,
    PluginError,
    Service,
    StateLost,
    Superseded,
    WorkerDied,
    decode,
    dump,
    encode,
)
from tests.sdk.client.interrupting import signal_at
from tests.support import inferd, wait_until
from tests.support.rig import Gate, answer, config, engine_status, script, submit

STREAMER = {"plugin": "streamer"}


@pytest.fixture(scope="module")
def service():
    engines = {
        "words": STREAMER,
        "strict": STREAMER | {"hang_timeout": 0.3, "reader_timeout": 0.3},
        "small": STREAMER | {"memory_limit": "60 MB", "dump_memory": "1 MiB"},
        "batched": STREAMER | {"max_batch": 2},
        "pair": {"plugin": "two-streams"},
        "chat": {"plugin": "stateful-streamer"},
        "rig": {},
        "threaded": {"plugin": "threaded"},
    }
    with Service(config=config({"drain_timeout": 1}, **engines)) as service:
        yield service


@pytest.fixture
def session(client, channel):
    with client.prepare("words", channel=channel) as session:
        yield session


def wait_for_the_cancel(gate):
    wait_until(Path(f"{gate.path}.cancelled").exists)


def wait_until_closed(session):
    wait_until(lambda: not session.infer("state")["open"])
    return session.infer("state")["endings"][-1]


def test_chunks_come_once_and_in_order(session):
    assert list(session.stream("count", 1000)) == list(range(1000))
    assert list(session.stream("count", 0)) == []
    assert wait_until_closed(session) is False


def test_large_chunks_may_all_be_kept(session):
    chunks = list(session.stream("arrays", 12, MAX_BYTES // 16))
    assert [np.unique(each).tolist() for each in chunks] == [[n] for n in range(12)]
    assert len(session.client.buffers()) == 12


def test_buffers_stream_too(session):
    found = []
    for chunk in session.process_stream(encode("count", 3)):
        with chunk:
            found += decode(chunk)
    assert found == [0, 1, 2]


@pytest.mark.parametrize(
    ("verb", "ahead"), [(("watchful",), MAX_CHUNKS), (("arrays", None, MAX_BYTES // 16), 4)]
)
def test_a_reader_holds_the_plugin_back_and_other_calls_go_on(session, verb, ahead):
    with session.stream(*verb) as stream:
        wait_until(lambda: session.infer("state")["made"] >= ahead)
        assert {session.infer("state")["made"] for _ in range(20)} == {ahead}
        assert engine_status(session.client, "words")["streams"] == 1
        next(stream)
        wait_until(lambda: session.infer("state")["made"] == ahead + 1)
    assert wait_until_closed(session) is True
    assert list(stream) == []


def test_a_reader_that_has_stopped_loses_its_stream_to_the_next(client, channel):
    with client.prepare("strict", channel=channel) as session:
        stopped, found = session.stream("count", timeout=0.2), []
        assert list(session.stream("count", 2)) == [0, 1]
        with pytest.raises(DeadlineExceeded, match="reader_timeout"):
            found.extend(stopped)
        assert found == list(range(MAX_CHUNKS))


def test_timeouts_count_from_the_latest_chunk(client):
    with client.prepare("strict") as session:
        assert len(list(session.stream("count", 12, 0.05, timeout=0.4))) == 12
        stream = session.stream("then", 1, "hang")
        assert next(stream) == 0
        with pytest.raises(WorkerDied, match="hang_timeout"):
            next(stream)


@pytest.mark.parametrize("how", ["wait", "give up"])
def test_a_deadline_between_chunks_reaches_the_plugin(session, gate, how):
    stream = session.stream("then", 1, how, gate.path, timeout=0.2)
    assert next(stream) == 0
    with pytest.raises(DeadlineExceeded, match="no further chunk"):
        next(stream)
    wait_for_the_cancel(gate)
    assert wait_until_closed(session) is True


@pytest.mark.parametrize(("how", "text"), [("raise", "told to"), ("nothing", "not a Response")])
def test_an_error_follows_the_chunks_before_it(session, how, text):
    stream, found = session.stream("then", 3, how), []
    with pytest.raises(PluginError, match=text):
        found.extend(stream)
    assert (found, list(stream), session.infer("state")["open"]) == ([0, 1, 2], [], 0)


def test_a_stream_that_has_begun_is_not_sent_again_and_one_that_waits_is(session, gate):
    begun = session.stream("then", 1, "segfault", gate.path)
    waiting = session.stream("count", 3)
    assert next(begun) == 0
    gate.open()
    with pytest.raises(WorkerDied, match="in the middle of this stream"):
        next(begun)
    assert list(waiting) == [0, 1, 2]


@pytest.mark.parametrize(("engine", "most"), [("words", 1), ("pair", 2)])
def test_no_more_streams_run_at_once_than_the_plugin_allows(client, engine, most):
    sessions = [client.prepare(engine) for _ in range(3)]
    streams = [session.stream("rivals", 40) for session in sessions]
    assert max(max(stream) for stream in streams) == most


def test_a_call_behind_a_queued_stream_runs_once_that_is_cancelled(session):
    with session.stream("count"), session.stream("count") as queued:
        behind = submit(session, "state")
        queued.close()
        assert answer(behind)["open"] == 1


@pytest.mark.parametrize("how", ["close", "drop", "session", "thread"])
def test_every_way_to_let_go_closes_the_generator(client, session, gate, how):
    other = client.prepare("words", latest_only=True)
    stream = other.stream("then", 1, "wait", gate.path)
    assert next(stream) == 0
    gate.wait_reached()
    if how == "close":
        stream.close()
    elif how == "drop":
        del stream
    elif how == "session":
        other.close()
        with pytest.raises(Closed):
            next(stream)
    else:
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(list, stream)
            stream.close()
            assert rest.result() == []
    wait_for_the_cancel(gate)
    assert wait_until_closed(session) is True


@pytest.mark.parametrize("call", ["stream('then', 1, 'wait',", "infer('until_cancelled',"])
def test_a_clients_death_cancels(service, session, channel, gate, call):
    code = (
        f"s = Client(dir).prepare('words', channel={channel!r})\nx = s.{call} sys.argv[2])\ninput()"
    )
    with script(code, service.dir, gate.path):
        gate.wait_reached()
    wait_for_the_cancel(gate)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("latest_only", [False, True])
def test_a_running_request_hears_of_a_cancel(client, channel, gate, in_thread, latest_only):
    with client.prepare("words", channel=channel, latest_only=latest_only) as session:
        errors = engine_status(client, "words")["errors"]
        running = submit(session, "until_cancelled", gate.path, in_thread)
        gate.wait_reached()
        behind = submit(session, "state")
        running.cancel()
        wait_for_the_cancel(gate)
        assert answer(behind)["open"] == 0
        assert engine_status(client, "words")["errors"] == errors


def test_every_request_of_a_batch_hears_of_its_cancel(client, gate):
    holder, *sessions = (client.prepare("batched", channel="lane") for _ in range(3))
    holding, batch = submit(holder, "until_cancelled", gate.path), Gate(f"{gate.path}-batch")
    gate.wait_reached()
    futures = [session.submit(encode(batch.path), timeout=5) for session in sessions]
    holding.cancel()
    batch.wait_reached()
    futures[1].cancel()
    assert answer(futures[0]) == "cut short"


def test_a_cancel_reaches_a_request_that_waits_to_run_alone_after_its_batch(client, gate):
    session, gates = client.prepare("batched"), [Gate(f"{gate.path}-{n}") for n in "ab"]
    holding = submit(session, "until_cancelled", gate.path)
    gate.wait_reached()
    first, second = (submit(session, "until_cancelled", each.path) for each in gates)
    holding.cancel()
    gates[0].wait_reached()  # so their batch has failed, for it takes only a path
    second.cancel()
    first.cancel()
    wait_for_the_cancel(gates[1])


def test_a_stream_reports_a_loss_of_state_once(client):
    with client.prepare("chat") as session:
        client.reload(engines=["chat"])
        with pytest.raises(StateLost):
            list(session.stream("count", 2))
        assert list(session.stream("count", 2)) == [0, 1]


def test_a_chunk_that_slips_in_as_a_stream_closes_is_not_given(session):
    stream = session.stream("count")
    assert next(stream) == 0
    late = stream._inbox.items.get()  # as if the reader's thread had it when another closed
    stream.close()
    with pytest.raises(StopIteration):
        stream._open(late, StopIteration)


def test_an_answer_that_a_deadline_has_cut_short_is_never_taken_for_whole(session, gate):
    for _ in range(10):
        with pytest.raises(DeadlineExceeded):
            session.infer("until_cancelled", gate.path, timeout=0.01)


def test_a_plugin_that_polls_for_a_cancel_still_counts_as_hung(client, gate):
    with client.prepare("strict") as session, pytest.raises(WorkerDied, match="hang_timeout"):
        session.infer("until_cancelled", gate.path)


def test_a_reload_lets_a_stream_finish_while_others_move_on(client, session):
    other, old = client.prepare("words"), session.infer("state")["pid"]
    stream = session.stream("count", 3 * MAX_CHUNKS)
    assert next(stream) == 0
    queued = other.stream("count", 2)
    with ThreadPoolExecutor() as pool:
        reload = pool.submit(client.reload, engines=["words"])
        assert list(queued) == [0, 1]
        assert (other.infer("state")["pid"] != old, session.infer("state")["pid"]) == (True, old)
        assert list(stream) == list(range(1, 3 * MAX_CHUNKS))
        assert reload.result()["replaced"] == ["words"]
    assert session.infer("state")["pid"] != old


def test_a_worker_over_its_memory_limit_still_answers_the_reader_of_a_stream(client):
    with client.prepare("small") as session:
        stream = session.stream("count", 2 * MAX_CHUNKS)
        assert next(stream) == 0
        old = session.infer("hoard", 60_000_000)
        assert session.infer("state")["pid"] == old
        assert list(stream) == list(range(1, 2 * MAX_CHUNKS))
        assert session.infer("state")["pid"] != old


@pytest.fixture
def interrupted(client):
    """A session, while SIGUSR1 raises KeyboardInterrupt."""
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with client.prepare("words", channel="lane") as session:
        yield session
    signal.signal(signal.SIGUSR1, previous)


def test_a_signal_never_makes_a_part_pass_for_the_whole(interrupted):
    for point in itertools.count():
        stream, found = interrupted.stream("count", 2), []
        reached = signal_at(point, partial(found.extend, stream))
        with suppress(Cancelled):
            assert [*found, *stream] == [0, 1]
        if not reached:
            break
    assert point > 20


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_signal_loses_no_chunk_of_a_task_in_silence(interrupted):
    def take(stream, found):
        step = anext(stream)
        try:
            while True:
                step.send(None)
        except StopIteration as stop:
            found.append(stop.value)

    async def main():
        for point in itertools.count():
            stream, found = interrupted.stream_async("count", 2), []
            wait_until(lambda stream=stream: stream._inbox.items.qsize() == 3)
            reached = signal_at(point, partial(take, stream, found))
            with suppress(Cancelled):
                assert found + [each async for each in stream] == [0, 1]
            if not reached:
                break
        return point

    assert asyncio.run(main()) > 20


@pytest.mark.parametrize("step", ["open", "close"])
def test_a_signal_leaves_no_stream_without_a_reader(interrupted, step):
    for point in itertools.count():
        streams = []
        if step == "open":
            endless = map(interrupted.stream, ["count"])
            reached = signal_at(point, partial(streams.extend, endless))
        else:
            streams.append(interrupted.stream("count"))
            reached = signal_at(point, streams[0].close)
        if not reached:
            streams[0].close()
            break
        streams.clear()
        assert list(interrupted.stream("count", 1, timeout=5)) == [0]
    assert point > 10


def test_a_client_that_stands_still_keeps_all_its_streams(service, client, gate):
    code = """
import signal
with Client(dir) as client, client.prepare("words", channel="lane") as session:
    first = session.stream("then", 0, "gated", sys.argv[2])
    streams = [session.stream("count", 60) for _ in range(40)]
    client.status()
    os.kill(os.getpid(), signal.SIGSTOP)
    print(all(list(each) == list(range(60)) for each in streams))
"""
    before = engine_status(client, "words")["requests"]
    with script(code, service.dir, gate.path) as child:
        wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
        gate.open()
        try:
            wait_until(lambda: engine_status(client, "words")["requests"] >= before + 41)
        finally:
            child.send_signal(signal.SIGCONT)
        assert child.stdout.readline().strip() == "True"


def test_a_reload_waits_only_so_long_for_a_stream(client):
    with client.prepare("words") as session:
        stream = session.stream("count", None, 0.01)
        assert next(stream) == 0
        client.reload(engines=["words"])
        with pytest.raises(WorkerDied, match="drain_timeout"):
            list(stream)
        assert list(session.stream("count", 2)) == [0, 1]


@pytest.mark.parametrize("engine", ["rig", "threaded"])
def test_a_plugin_that_does_not_stream_gives_one_chunk(client, engine):
    assert list(client.prepare(engine).stream("echo", 5)) == [5]


def test_a_plugin_that_only_streams_says_so(client):
    with pytest.raises(InvalidInput, match="only streams"):
        client.prepare("pair").infer("state")


def test_a_stream_is_dumped(session):
    with dump.capture(session) as layers:
        assert list(session.stream("layers")) == [0, 1, 2]
    assert [layer.name for layer in layers] == ["step0", "step1", "step2"]


def test_the_dump_of_a_stream_is_bounded(client):
    with client.prepare("small") as session:
        with pytest.raises(dump.DumpError, match="dump_memory"), dump.capture(session):
            found = list(session.stream("layers", 2**17))
        assert found == [0, 1, 2]


def test_status_has_the_time_to_the_first_chunk(client):
    before = dict(engine_status(client, "pair")["first_chunk"]["buckets"])
    assert len(list(client.prepare("pair").stream("count", 4, 0.05))) == 4
    after = engine_status(client, "pair")["first_chunk"]["buckets"]
    ((edge, count),) = [
        (edge, n - before.get(edge, 0)) for edge, n in after if n != before.get(edge)
    ]
    assert count == 1
    assert edge >= 0.05
    assert "first chunk p50" in inferd("status", "--dir", client.dir).stdout


@pytest.mark.parametrize("engine", ["rig", "threaded"])
def test_status_counts_what_latest_only_drops(client, gate, engine):
    before = engine_status(client, engine)["superseded"]
    with client.prepare(engine, latest_only=True) as session:
        futures = [gate.hold(session), *(submit(session, "echo", n) for n in range(6))]
        gate.open()
        dropped = [each for each in futures if isinstance(each.exception(), Superseded)]
        for future in set(futures) - set(dropped):
            answer(future)
    assert engine_status(client, engine)["superseded"] - before == len(dropped)
    assert dropped or engine == "threaded"


def test_streams_for_asyncio(service, channel, gate):
    async def main():
        async with Client(service.dir) as client:
            session = await client.prepare_async("words", channel=channel)
            async with session.stream_async("count", 200) as stream:
                assert [each async for each in stream] == list(range(200))
            with pytest.raises(PluginError):
                await anext(session.stream_async("then", 0, "raise"))
            stream = session.stream_async("then", 0, "wait", gate.path)
            await asyncio.to_thread(gate.wait_reached)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
            await asyncio.to_thread(wait_for_the_cancel, gate)
            for _ in range(3):
                with pytest.raises(Cancelled):
                    await asyncio.wait_for(anext(stream), 5)
            with pytest.raises(EngineNotFound):
                await client.prepare_async("none")

    asyncio.run(main())


def test_preparing_and_closing_leave_the_event_loop_free(client, gate):
    async def main(session):
        held = gate.hold(session)
        preparing = asyncio.create_task(client.prepare_async("rig"))
        abandoned = asyncio.create_task(client.prepare_async("rig"))
        closing = asyncio.create_task(session.close_async())
        done, _ = await asyncio.wait([preparing, abandoned, closing], timeout=0.05)
        abandoned.cancel()
        gate.open()
        assert not done
        await closing
        answer(held)
        async with await preparing as fresh:
            assert await fresh.infer_async("echo", 1) == 1

    asyncio.run(main(client.prepare("rig")))
    wait_until(lambda: engine_status(client, "rig")["sessions"] == 0)
