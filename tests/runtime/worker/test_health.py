"""A plugin's `check` decides whose fault a failure is, and a failure leaves no trace in a state."""

import asyncio

import numpy as np
import pytest

from inferd.sdk import Client, DeadlineExceeded, InvalidInput, LoadFailed, PluginError, Service
from inferd.sdk.plugin import PluginSession, Request
from tests.support import onnx, wait_until, worker_pid
from tests.support.opening import opened
from tests.support.plugins import algorithm
from tests.support.rig import PLUGINS, answer, engine_status, submit

DEVICE = """
    stateless = True

    def load(self, context):
        self.folder = context.options["folder"]
        self.handle = self.device()

    def device(self):
        import os
        return os.readlink(self.folder + "/device")

    def check(self):
        if self.handle != self.device() or self.handle == "gone":
            raise InvalidInput("the device is lost")

    def sync_process(self, request):
        self.check()
        (value,) = decode(request.msg)
        if value == "bad":
            raise InvalidInput("that is bad")
        __import__("time").sleep(value)
        return Response(request.encode(self.handle))

    def batch_process(self, requests):
        return list(map(self.sync_process, requests))
"""

SUMMING = """
    stateless = True

    def load(self, context):
        self.model = context.open_model()

    def sync_process(self, request):
        x, gate = decode(request.msg)
        (total,) = self.model.run([x], request)
        if gate == "fail":
            raise InvalidInput("after the model")
        if gate:
            __import__("rig").wait_at(gate)
        return Response(request.encode(float(total[0])))
"""
COUNTING = """
    def stream_process(self, request):
        chunks, fails = decode(request.msg)
        for _ in range(chunks):
            (total,) = self.model.run([__import__("numpy").ones(1, "float32")], request)
            yield Response(request.encode(float(total[0])))
        if fails:
            raise InvalidInput("after the chunks")
        while True:
            yield Response()
"""
SUM = "g (float[1] x, float[1] s) => (float[1] y, float[1] t) { y = Add(x, s) t = Abs(y) }"
ONE = np.ones(1, "float32")


def plug(folder, device):
    (folder / "next").symlink_to(device)
    (folder / "next").rename(folder / "device")


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "npu.py").write_text(algorithm("npu", body=DEVICE))
    plug(tmp_path, "first")

    def serve(**more):
        engine = {"plugin": "npu", "options": {"folder": str(tmp_path)}, **more}
        return Service(config={"plugin_path": [tmp_path], "engines": {"npu": engine}})

    return serve


def test_bad_input_reaches_the_log_and_costs_no_worker_but_a_later_loss_does(
    serve, tmp_path, capfd
):
    with serve() as service, Client(service.dir) as client, client.prepare("npu") as session:
        for _ in range(50):
            with pytest.raises(InvalidInput):
                session.infer("bad")
        assert session.infer(0) == "first"
        assert engine_status(client, "npu")["restarts"] == 0
        plug(tmp_path, "second")
        with pytest.raises((InvalidInput, PluginError), match="device is lost"):
            session.infer(0)
        wait_until(lambda: engine_status(client, "npu")["restarts"] == 1)
    assert "failed: that is bad" in capfd.readouterr().err


def test_a_lost_device_is_not_the_callers_fault_and_gets_a_new_worker(serve, tmp_path):
    with serve() as service, Client(service.dir) as client, client.prepare("npu") as session:
        plug(tmp_path, "second")
        with pytest.raises(PluginError, match=r"being replaced.*the device is lost"):
            session.infer(0)
        assert session.infer(0) == "second"
        assert client.status()["healthy"]
        plug(tmp_path, "gone")
        with pytest.raises(PluginError):
            session.infer(0)
        with pytest.raises(LoadFailed, match="check failed: the device is lost"):
            session.infer(0)
        assert not client.status()["healthy"]


def test_a_reload_refuses_a_version_that_cannot_answer(serve, tmp_path):
    with serve() as service, Client(service.dir) as client, client.prepare("npu") as session:
        (tmp_path / "npu.py").write_text(algorithm("npu", body=DEVICE.replace("gone", "first")))
        with pytest.raises(LoadFailed, match="check failed"):
            client.reload()
        assert session.infer(0) == "first"


def test_each_request_of_a_batch_has_its_own_hang_timeout(serve):
    with serve(max_batch=16, hang_timeout=0.4) as service, Client(service.dir) as client:
        session, worker = client.prepare("npu"), worker_pid(client, "npu")
        futures = [submit(session, 0.1) for _ in range(12)]
        assert [answer(each) for each in futures] == ["first"] * 12
        assert worker_pid(client, "npu") == worker


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sum")
    (folder / "summing.py").write_text(algorithm("summing", body=SUMMING))
    (folder / "counting.py").write_text(algorithm("counting", body=SUMMING + COUNTING))
    fed = {"model": onnx.save(folder / "sum.onnx", SUM), "feedback": {"t": "s"}}
    engines = {"sum": {"plugin": "summing", **fed}, "count": {"plugin": "counting", **fed}}
    with Service(config={"plugin_path": [folder, PLUGINS], "engines": engines}) as service:
        yield service


def test_a_request_that_times_out_or_fails_leaves_the_fed_back_state(client, channel, gate):
    with client.prepare("sum", channel=channel) as session:
        assert session.infer(ONE, "") == 1
        late = submit(session, ONE, gate.path, timeout=0.5)
        gate.wait_reached()
        with pytest.raises(DeadlineExceeded):
            late.result()
        gate.open()
        assert session.infer(ONE, "") == 2
        with pytest.raises(InvalidInput):
            session.infer(ONE, "fail")
        assert session.infer(ONE, "") == 3


def test_a_task_that_is_cancelled_after_its_reply_has_come_leaves_the_state(client, channel):
    async def cancel_late(session):
        task = asyncio.create_task(session.infer_async(ONE, ""))
        await asyncio.sleep(0)
        with pytest.raises(InvalidInput):
            session.get_option("none")  # which is answered after the request
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with client.prepare("sum", channel=channel) as session:
        asyncio.run(cancel_late(session))
        assert session.infer(ONE, "") == 1


def test_closing_a_stream_after_its_one_chunk_keeps_the_fed_back_state(client, channel):
    with client.prepare("sum", channel=channel) as session:
        for total in range(1, 100):
            with session.stream(ONE, "") as stream:
                assert next(stream) == total


def test_a_stream_is_not_taken_back_once_a_chunk_has_been_read(client):
    with client.prepare("count") as session:
        with session.stream(2, False) as closed_early:
            assert [next(closed_early), next(closed_early)] == [1, 2]
        with session.stream(2, True) as failing:  # which starts once that has ended
            assert [next(failing), next(failing)] == [3, 4]
            with pytest.raises(InvalidInput, match="after the chunks"):
                next(failing)
        assert session.infer(ONE, "") == 5


def test_a_request_that_others_have_built_on_cannot_be_taken_back(tmp_path):
    model = opened(onnx.save(tmp_path / "sum.onnx", SUM), feedback={"t": "s"})
    session = PluginSession(1, 0, 0)
    for number in (1, 2, 3):
        model.run([ONE], Request(number, 0, None, session, None))
    assert [model.undo(session, number) for number in (9, 3, 1)] == [True, True, False]
    for number in (4, 5, 4):  # a stream, with a request between two of its chunks
        model.run([ONE], Request(number, 0, None, session, None))
    assert not model.undo(session, 4)
