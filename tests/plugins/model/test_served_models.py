"""Through a real service: inputs that may be left out, repositories, batches and memory."""

import json
import os
import signal

import numpy as np
import psutil
import pytest

from inferd.ipc.codec import decode, encode
from inferd.sdk import Client, InvalidInput, LoadFailed, Service
from tests.support import inferd, onnx, wait_until, worker_pid
from tests.tools.gateway.test_gateway import start

X = np.float32([1, 2])
MODELS = {
    "relu/1": "(float[N] x) => (float[N] y) { y = Neg(x) }",
    "relu/2": "(float[N] x) => (float[N] y) { y = Relu(x) }",
    "default/1": "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {10, 20}> {y = Add(x, w)}",
    "optional/1": "(float[2] x, optional(float[2]) o) => (bool y) { y = OptionalHasElement(o) }",
    "ranks/1": "(float[] x, float k) => (float[] y) { y = Mul(x, k) }",
    "text/1": "(string[N] x) => (string[N] y) { y = Identity(x) }",
    "arena/1": "(float[1] x, int64[1] s) => (float[1] y) { e = Expand(x, s) y = ReduceMax(e) }",
    "mixing/1": "(float[N] x) => (float[N] y) { y = Softmax(x) }",
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for place, text in MODELS.items():
        (folder / place).mkdir(parents=True)
        onnx.save(folder / place / "model.onnx", f"g {text}")
    engines = {
        f"{name}-8": {"model": folder / name / "1/model.onnx", "max_batch": 8}
        for name in ("relu", "mixing")
    }
    with Service([folder], {"engines": engines}) as service:
        yield service


def test_a_repository_serves_its_highest_versions(client):
    with client.prepare("relu") as session:
        assert session.infer(np.float32([2, -2])).tolist() == [2, 0]


def test_an_input_with_a_default_may_be_given_by_name(client):
    with client.prepare("default") as session:
        assert [spec.name for spec in session.inputs] == ["x"]
        assert session.infer(x=X, w=X).tolist() == session.infer(X, w=X).tolist() == [2, 4]
        assert session.infer(x=X).tolist() == session.infer(X).tolist() == [11, 22]
        for named in ({"w": X}, {"x": X, "v": X}):
            with pytest.raises(InvalidInput, match=r"\['x', 'w'\], of which \['w'\] may be left"):
                session.infer(named)
        with pytest.raises(InvalidInput, match="'w' must be float32"):
            session.infer(X, w=X.astype("int8"))


def test_an_optional_input_may_be_left_out(client):
    with client.prepare("optional") as session:
        answers = session.infer(X), session.infer(x=X), session.infer(X, None), session.infer(X, X)
        assert [each.item() for each in answers] == [False, False, False, True]


def test_strings_may_be_objects(client):
    with client.prepare("text") as session:
        for words in (["grüße", ""], []):
            assert session.infer(np.array(words, object)).tolist() == words


def test_the_gateway_takes_what_the_model_takes(service):
    def infer(engine, **arrays):
        inputs = [
            {"name": name, "datatype": "FP32", "shape": a.shape, "data": a.ravel().tolist()}
            for name, a in arrays.items()
        ]
        status, answer = gateway.ask(f"/v2/models/{engine}/infer", {"inputs": inputs})
        return answer["outputs"][0]["data"] if status == 200 else status

    with start(service.dir) as gateway:
        assert [infer("default", x=X, w=X), infer("default", x=X)] == [[2, 4], [11, 22]]
        assert [infer("optional", x=X), infer("optional", x=X, o=X)] == [[False], [True]]
        assert infer("default", w=X) == infer("default", x=X, v=X) == 400
        assert infer("ranks", x=X.reshape(1, 2, 1), k=np.float32(3)) == [3, 6]
        assert [each["shape"] for each in gateway.ask("/v2/models/ranks")[1]["inputs"]] == [
            [-1],
            [],
        ]


def test_the_command_line_takes_defaults_and_optional_inputs(service, tmp_path):
    np.save(file := tmp_path / "x.npy", X)
    for engine, more, wanted in (("default", [f"w={file}"], [2, 4]), ("optional", [], False)):
        done = inferd("run", engine, file, *more, "--json", f"--dir={service.dir}")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["outputs"][0]["value"] == wanted


def test_queued_callers_each_get_their_own_rows_and_errors(service, client):
    with Client(service.dir) as other:
        sessions = [each.prepare("relu-8", channel="lane") for each in (client, other)]
        inputs = [np.arange(2000 * at + 1, dtype="float32") + at for at in range(6)]
        os.kill(pid := worker_pid(client, "relu-8"), signal.SIGSTOP)
        try:
            bad = sessions[0].submit(encode(X.astype("int8")))
            futures = [sessions[at % 2].submit(encode(x)) for at, x in enumerate(inputs)]
        finally:
            os.kill(pid, signal.SIGCONT)
        assert isinstance(bad.exception(), InvalidInput)
        for x, future in zip(inputs, futures, strict=True):
            with future.result() as result:
                np.testing.assert_array_equal(decode(result)[0], -x, strict=True)
        for session in sessions:
            session.close()
    with pytest.raises(LoadFailed, match="rows are not independent"):
        client.prepare("mixing-8")


def test_the_memory_of_a_large_request_comes_back_by_itself(client):
    with client.prepare("arena") as session:
        worker, x = psutil.Process(worker_pid(client, "arena")), X[:1]
        session.infer(x, np.int64([10]))
        limit = worker.memory_info().rss + 32 * 2**20
        session.infer(x, np.int64([30_000_000]))
        assert worker.memory_info().rss > limit
        wait_until(lambda: worker.memory_info().rss < limit)
        assert session.infer(x, np.int64([10])) == 1
