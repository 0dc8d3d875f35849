"""What ONNX Runtime takes in process: types, ranks, defaults, formats and settings."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from inferd.plugins.onnx.session import library
from inferd.sdk import Client, ConfigError, InvalidInput, LoadFailed, Service
from tests.support.onnx import build, save
from tests.support.opening import opened

SCALED = "g (float[] x, float k) => (float[] y, float same) { y = Mul(x, k) same = Identity(k) }"
PLAIN = "float double float16 bool string int8 int16 int32 int64 uint8 uint16 uint32 uint64"


def casting(path, given, made):
    to = getattr(onnx.TensorProto, made.upper())
    return save(path, f"g ({given}[2] x) => ({made}[2] y) {{ y = Cast<to = {to}>(x) }}", 21)


@pytest.mark.parametrize("kind", PLAIN.split())
def test_each_type_of_numpy_is_exact(tmp_path, kind):
    model = opened(casting(tmp_path / "m.onnx", kind, kind))
    x = np.array([-1, 0]).astype(model.inputs[0].dtype)
    assert model.run([x])[0].tolist() == x.tolist()


@pytest.mark.parametrize("kind", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4", "uint4"])
def test_any_other_type_is_refused_by_name(tmp_path, kind):
    for name, ends in (("x", (kind, "float")), ("y", ("float", kind))):
        with pytest.raises(LoadFailed, match=rf"'{name}' has the type tensor\({kind}\)"):
            opened(casting(tmp_path / "m.onnx", *ends))


def test_strings_come_in_any_form(tmp_path):
    model, words = opened(casting(tmp_path / "m.onnx", "string", "string")), ["grüße", "a\0b"]
    for form in (words, [word.encode() for word in words]):
        for value in (form, np.array(form), np.array(form, object)):
            assert model.run([value])[0].tolist() == words
    with pytest.raises(InvalidInput, match="UTF-8"):
        model.run([[b"\xff", b""]])


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_a_scalar_is_told_from_an_unknown_rank(tmp_path, suffix):
    path = save(tmp_path / "m.onnx", SCALED)
    if suffix == "ort":
        options = library().SessionOptions()
        options.optimized_model_filepath = str(path := tmp_path / "m.ort")
        library().InferenceSession(tmp_path / "m.onnx", options)
    model = opened(path)
    assert [spec.shape for spec in (*model.inputs, *model.outputs)] == [None, (), None, ()]
    assert {each.operator for each in model.plan.operators} == {"Mul", "Identity"}
    for k in (np.float32(3), np.float32([3]), [3]):
        assert model.run([[[1, 2]], k])[0].tolist() == [[3, 6]]
    with pytest.raises(InvalidInput, match="'x' is no float32 array"):
        model.run([[[1], 2], k])


def test_a_list_for_integers_may_hold_no_fraction(tmp_path):
    model = opened(save(tmp_path / "m.onnx", "g (int64[N] x) => (int64[N] y) { y = Neg(x) }"))
    assert model.run([[1, 2.0]])[0].tolist() == [-1, -2]
    with pytest.raises(InvalidInput, match="would change its values"):
        model.run([[1, 1.7]])


def test_a_damaged_ort_file_is_refused(tmp_path):
    for contents in (b"", b"\xff\xff\0\0ORTM", build(SCALED).SerializeToString()):
        (tmp_path / "m.ort").write_bytes(contents)
        with pytest.raises(LoadFailed, match="damaged or cut short"):
            opened(tmp_path / "m.ort")


def test_external_data_needs_no_length(tmp_path):
    model = build("g (float[2] x) => (float[2] y) { t = Add(x, a) y = Mul(t, b) }")
    (tmp_path / "data").mkdir()
    np.float32([1, 2, 3, 4, 99]).tofile(tmp_path / "data/w.bin")
    for name, more in (("a", {}), ("b", {"offset": "8"})):
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=[2], data_location=1)
        for key, value in {"location": "data/w.bin", **more}.items():
            tensor.external_data.add(key=key, value=value)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with Service([tmp_path]) as service, Client(service.dir) as client, client.prepare("m") as m:
        assert m.infer(np.float32([1, 1])).tolist() == [6, 12]


@pytest.mark.parametrize("padding", range(4))
def test_large_weights_are_read_in_place_wherever_they_lie(tmp_path, padding):
    random = np.random.default_rng(0)
    weights = {"table": random.random((2**16, 64), "float32"), "w": random.random((64, 99), "f")}
    model = build("g (int64[N] at) => (float[N, 99] y) { x = Gather(table, at) y = MatMul(x, w) }")
    model.producer_name = "x" * (1 + padding)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path := tmp_path / "m.onnx")
    at = np.int64([0, 2**16 - 1, 777])
    own = library().InferenceSession(path).run(None, {"at": at})
    served = opened(path)
    np.testing.assert_array_equal(served.run([at]), own)
    with path.open("r+b") as file:  # which no one can do to the store's copy
        file.seek(path.read_bytes().index(weights["table"][777].tobytes()))
        file.write(bytes(64 * 4))
    assert not served.run([at])[0][2].any()


def test_session_options_reach_the_runtime(tmp_path):
    path = save(
        tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { t = Identity(x) y = Neg(t) }"
    )
    for level, count in (("ORT_DISABLE_ALL", 2), ("ORT_ENABLE_BASIC", 1)):
        options = {"graph_optimization_level": level, "optimized_model_filepath": f"{path}.out"}
        opened(path, session_options=options)
        assert len(onnx.load_from_string(Path(f"{path}.out").read_bytes()).graph.node) == count
    opened(path, session_options={**options, "session.save_model_format": "ORT"})
    assert Path(f"{path}.out").read_bytes()[4:8] == b"ORTM"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"providers": ["NoExecutionProvider"]}, "no provider 'NoExecutionProvider', but .*CPU"),
        ({"provider_options": {"CUDAExecutionProvider": {}}}, "not among its `providers`"),
        ({"session_options": {"enable_mem_patern": False}}, "choices are .*enable_mem_pattern"),
        ({"session_options": {"enable_mem_pattern": "no"}}, "must be of type bool"),
        ({"session_options": {"execution_mode": "fast"}}, "one of ORT_SEQUENTIAL"),
        ({"session_options": {"inter_op_num_threads": 2**40}}, "out of range"),
        ({"session_options": {"a." * 999: 1}}, "session_options: "),
        ({"signature": "serving_default"}, "no signatures"),
    ],
)
def test_a_setting_that_cannot_hold_fails_the_load(tmp_path, settings, message):
    with pytest.raises((LoadFailed, ConfigError), match=message):
        opened(save(tmp_path / "m.onnx", SCALED), **settings)


def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(tmp_path, monkeypatch):
    """As when its library is missing: ONNX Runtime lists it, warns, and goes on without it."""
    names = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(library(), "get_available_providers", lambda: names)
    with pytest.raises(LoadFailed, match="CUDAExecutionProvider"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        opened(save(tmp_path / "m.onnx", SCALED), providers=names)


def test_providers_are_not_ignored_for_another_format(tmp_path):
    with pytest.raises(ConfigError, match="providers: it is for ONNX models"):
        opened(tmp_path / "m.tflite", providers=["CPUExecutionProvider"])
