"""The stand-ins beside the real classes, on the same files."""

import gc
import shutil
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest

from inferd.plugins.onnx.session import library
from inferd.sdk import EngineNotFound, InvalidInput, Service, Session, compat
from tests.plugins.tflite.test_signatures import A, B, passing, signed
from tests.support import wait_until
from tests.support.detectors import ssd
from tests.support.tflite import Interpreter, add_constant

X = np.float32([[1, 2], [3, 4], [5, 6]])
MIXED = """
<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2], producer_name: "us", model_version: 3,
 doc_string: "größe", metadata_props: ["names": "{0: 'cat', 1: 'dog'}", "rate": "16000"]>
g (float[batch, 2] x, string[-1] timeout, float[2] bias = {10, 20})
=> (float[batch, 2] y, string[?] text, float total, seq(map(int64, float)) scores) {
    y = Add(x, bias)
    text = Identity(timeout)
    total = ReduceSum<keepdims = 0>(x)
    scores = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(x)
}
"""


def with_weights_beside(folder, value):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([value] * 2), "w"))
    folder.mkdir()
    how = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(model, folder / "m.onnx", **how)
    return folder / "m.onnx"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compat")


@pytest.fixture(scope="module")
def service(folder):
    onnx.save(onnx.parser.parse_model(MIXED), folder / "mixed.onnx")
    options = library().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "small.ort"), 3
    library().InferenceSession(with_weights_beside(folder / "one", 1), options)
    signatures = signed(folder / "signed.tflite", ["encode", "serving_default", "decode"])
    models = {
        "add": add_constant(folder / "add.tflite"),
        "ssd": ssd(folder / "ssd.tflite", range(4)),
        "text": passing(folder / "text.tflite", "STRING", (2,)),
        "signed": signatures,
        "mixed": folder / "mixed.onnx",
        "ort": folder / "small.ort",
        "one": folder / "one/m.onnx",
        "two": with_weights_beside(folder / "two", 2),
    }
    engines = {
        "loop": {"model": models["add"], "feedback": {"y": "x"}},
        "encode": {"model": signatures, "signature": "encode", "channels": ["zmq"]},
        **{name: {"model": model} for name, model in models.items()},
    }
    with Service(config={"engines": engines}) as service:
        yield service


def assert_same(ours, real):
    """In types too, but for the keys that one version of a runtime has and another lacks."""
    assert type(ours) is type(real)
    if isinstance(real, dict):
        assert ours.keys() - {"block_size"} == real.keys() - {"block_size"}
        ours, real = ([each[key] for key in real] for each in (ours, real))
    if isinstance(real, list | tuple):
        for pair in zip(ours, real, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, real, strict=True)


def both_interpreters(path, client, program):
    with closing(compat.Interpreter(str(path), num_threads=4, client=client)) as ours:
        assert_same(list(program(ours)), list(program(Interpreter(str(path)))))


@pytest.mark.parametrize("name", ["add", "ssd"])
def test_the_usual_program_sees_what_litert_shows(client, folder, name):
    def program(interpreter):
        yield interpreter.get_input_details()
        interpreter.allocate_tensors()
        (given,), taken = interpreter.get_input_details(), interpreter.get_output_details()
        yield taken, interpreter.get_signature_list()
        value = np.full(given["shape"], 3, given["dtype"])
        interpreter.set_tensor(given["index"], value)
        value[...] = 0
        interpreter.invoke()
        yield [interpreter.get_tensor(each["index"])[..., :1] for each in taken[-1:]]
        interpreter.tensor(given["index"])()[...] = 5
        interpreter.invoke()
        interpreter.get_tensor(taken[-1]["index"])[...] = 0
        yield interpreter.tensor(taken[-1]["index"])().copy(), interpreter.get_output_details()

    both_interpreters(folder / f"{name}.tflite", client, program)


def test_a_resize_shows_in_the_outputs_before_a_run(client, folder):
    def program(interpreter):
        (given,) = interpreter.get_input_details()
        interpreter.resize_tensor_input(given["index"], [3, 4], strict=True)
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), (taken := interpreter.get_output_details())
        interpreter.set_tensor(given["index"], np.ones((3, 4), "float32"))
        interpreter.invoke()
        yield interpreter.get_tensor(taken[0]["index"])

    both_interpreters(folder / "add.tflite", client, program)


def test_strings_come_as_litert_gives_them(client, folder):
    def program(interpreter):
        interpreter.allocate_tensors()
        for text in (np.array([b"a", b"bc"]), np.array(["größe".encode(), b""], object)):
            interpreter.set_tensor(0, text)
            interpreter.invoke()
            yield interpreter.get_tensor(0)

    both_interpreters(folder / "text.tflite", client, program)


def test_each_signature_and_the_main_subgraph_find_their_engine(client, folder):
    def program(interpreter):
        yield interpreter.get_signature_list()
        for key in ("serving_default", "encode"):
            runner = interpreter.get_signature_runner(key)
            yield runner(a=A, b=B), runner(a=X, b=X * 3)
            yield runner.get_input_details(), runner.get_output_details()
        del runner  # LiteRT does not run while one exists
        for each in interpreter.get_input_details():
            interpreter.set_tensor(each["index"], X * each["index"])
        interpreter.invoke()
        yield [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    both_interpreters(folder / "signed.tflite", client, program)
    with closing(compat.Interpreter(folder / "signed.tflite", client=client)) as interpreter:
        with pytest.raises(EngineNotFound, match='signature = "decode"'):
            interpreter.get_signature_runner("decode")
        with pytest.raises(ValueError, match=r"signature_key is None.*'encode'"):
            interpreter.get_signature_runner()


def test_signatures_with_state_are_not_run_apart(client, folder, monkeypatch):
    with closing(compat.Interpreter(folder / "signed.tflite", client=client)) as interpreter:
        interpreter.get_signature_runner("serving_default")
        monkeypatch.setattr(Session, "info", SimpleNamespace(stateless=False))
        with pytest.raises(NotImplementedError, match="cannot share variables"):
            interpreter.get_signature_runner("encode")


def test_an_interpreter_says_what_it_refuses(client, folder):
    content = (folder / "add.tflite").read_bytes()
    with closing(compat.Interpreter(model_content=content, client=client)) as interpreter:
        index = interpreter.get_input_details()[0]["index"]
        with pytest.raises(ValueError, match="allocate_tensors"):
            interpreter.invoke()
        interpreter.allocate_tensors()
        for value in (np.ones((1, 4)), np.ones(4, "float32")):
            with pytest.raises(ValueError, match=r"'x' must be float32 of shape \(1, 4\)"):
                interpreter.set_tensor(index, value)
        with pytest.raises(NotImplementedError, match="only free dimensions"):
            interpreter.resize_tensor_input(index, [1, 5])
        with pytest.raises(NotImplementedError, match="no input or output"):
            interpreter.get_tensor(99)
        with pytest.raises(NotImplementedError, match="inferd dump"):
            interpreter.get_tensor_details()
    with pytest.raises(InvalidInput, match="not a TFLite model"):
        compat.Interpreter(folder / "mixed.onnx", client=client)


def test_a_streaming_model_keeps_its_state_until_a_reset(data, monkeypatch):
    def program(interpreter):
        interpreter.allocate_tensors()
        (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
        for step in np.random.default_rng(0).integers(-128, 127, (40, *given["shape"]), "int8"):
            interpreter.set_tensor(given["index"], step)
            interpreter.invoke()
            yield interpreter.get_tensor(taken["index"])

    model = data / "public/voice/alexa.tflite"
    with Service([model]) as service:
        monkeypatch.setenv("INFERD_DIR", str(service.dir))
        with closing(compat.Interpreter(model)) as ours:
            real = list(program(Interpreter(str(model))))
            assert_same(list(program(ours)), real)
            ours.reset_all_variables()
            assert_same(list(program(ours)), real)


@pytest.mark.parametrize("name", ["mixed.onnx", "small.ort"])
def test_a_session_describes_its_model_as_onnx_runtime_does(client, folder, name):
    real = library().InferenceSession(folder / name)
    with closing(compat.InferenceSession(folder / name, client=client)) as ours:
        for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
            shown = (
                [(a.name, a.type, a.shape) for a in getattr(s, method)()] for s in (ours, real)
            )
            assert next(shown) == next(shown)
        about = vars(ours.get_modelmeta())
        assert about == {key: getattr(real.get_modelmeta(), key) for key in about}


def test_a_session_answers_as_onnx_runtime_does(client, folder):
    real = library().InferenceSession(folder / "mixed.onnx")
    feed = {"timeout": np.array(["größe", ""], object), "x": X}
    with closing(compat.InferenceSession(folder / "mixed.onnx", None, [], client=client)) as ours:
        for names, changes in [
            (None, {}),
            (["total", "y"], {"bias": np.float32([1, 1])}),
            (["scores"], {"x": X.tolist(), "timeout": ["a"]}),
            ([], {"x": library().OrtValue.ortvalue_from_numpy(X)}),
        ]:
            assert_same(ours.run(names, feed | changes), real.run(names, feed | changes))
        (large,) = ours.run(["y"], feed | {"x": np.ones((2000, 2), "float32")})
        assert large.flags.writeable and large.flags.owndata
        with pytest.raises(ValueError, match=r"output_names has \['z'\]"):
            ours.run(["z"], feed)
        with pytest.raises(ValueError, match="'timeout'"):
            ours.run(None, {"x": X})
        with pytest.raises(NotImplementedError, match="use `run`"):
            ours.io_binding()


def test_a_model_is_found_by_its_content_and_that_of_its_weights(client, folder, tmp_path):
    for name, value in (("two", 2), ("one", 1)):
        copy = shutil.copytree(folder / name, tmp_path / name)
        path = (copy / "m.onnx").rename(copy / "another name.bin")
        with closing(compat.InferenceSession(path, client=client)) as session:
            assert session.run(None, {"x": np.float32([0, 0])})[0].tolist() == [value] * 2
    unserved = with_weights_beside(tmp_path / "three", 3)
    with pytest.raises(EngineNotFound, match=f"run `inferd serve {unserved}`"):
        compat.InferenceSession(unserved, client=client)
    with pytest.raises(EngineNotFound, match="inferd serve"):
        compat.Interpreter(add_constant(tmp_path / "add.tflite", 2.0), client=client)
    assert client.status()["engines"]["loop"]["state"] == "idle"


@pytest.mark.filterwarnings("error")
def test_dropping_one_releases_its_engine(client, service, folder, monkeypatch):
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    gc.disable()
    try:
        compat.Interpreter(folder / "add.tflite").allocate_tensors()
        wait_until(lambda: len(client.status()["clients"]) == 1)
    finally:
        gc.enable()
    wait_until(lambda: client.status()["engines"]["add"]["sessions"] == 0)


def test_a_program_may_fork_and_loads_no_runtime(service, folder, monkeypatch):
    code = """
import os, sys, numpy
from inferd.sdk.compat import InferenceSession
session = InferenceSession(sys.argv[1])
child = os.fork()
assert session.run(None, {"x": numpy.float32([1, 2])})[0].tolist() == [2, 3]
assert not {"onnxruntime", "ai_edge_litert", "zmq"} & set(sys.modules)
sys.exit(child and os.wait()[1] != 0)
"""
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    subprocess.run([sys.executable, "-P", "-c", code, folder / "one/m.onnx"], check=True)


def test_a_session_gives_its_models_metadata(client):
    with client.prepare("mixed") as session:
        metadata = session.metadata()
    assert (list(metadata.labels), metadata.notes["rate"]) == (["cat", "dog"], "16000")
