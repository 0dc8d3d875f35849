"""Each argument of each public call gets each wrong value, and the error must name it."""

import inspect
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import pytest

from inferd.sdk import Client, InferdError, Service, aie, decode, dump, npu, ops
from tests.support.rig import config

STRANGER = object()  # which only a flag may take
WRONG = [STRANGER, None, "wrong", b"wrong", -3, 2.5, np.nan, 2**70, [STRANGER], (0, 1, 2)]
FLAGS = {"trace", "is_reuse_source"}


@pytest.fixture(scope="module")
def service():
    with Service(config=config(rig={}, probe={"plugin": "probe"})) as service:
        yield service


@pytest.fixture(autouse=True)
def no_other_service(service, monkeypatch, tmp_path):
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    monkeypatch.chdir(tmp_path)


def faults(call, /, **good):
    parameters = inspect.signature(call).parameters.values()
    for name in [each.name for each in parameters if "VAR" not in each.kind.name]:
        for value in WRONG:
            try:
                result = call(**{**good, name: value})
            except (InferdError, TypeError) as error:
                unknown = value == "wrong" and "wrong" in str(error)  # such as a file's name
                if name not in str(error) and not unknown:
                    yield f"{call}: {name}={value!r} raises {error!r}"
            except Exception as error:
                yield f"{call}: {name}={value!r} raises {error!r}"
            else:
                if value is STRANGER and name not in FLAGS:
                    yield f"{call}: {name} takes anything"
                result = result.result() if isinstance(result, Future) else result
                if isinstance(result, AbstractContextManager):
                    result.__exit__(None, None, None)


def test_the_client(service, client):
    session, probe = (client.prepare(name, channel="lane") for name in ("rig", "probe"))

    def capture(session, mode="all", layers=None):
        with dump.capture(session, mode, layers):
            pass

    def close(data=b"", timeout=None):
        client.prepare("rig", channel="lane").close(data, timeout)

    with client.alloc(8) as buffer:
        found = [
            *faults(Client, dir=service.dir),
            *faults(client.prepare, engine="rig", channel="lane"),
            *faults(client.alloc, length=8),
            *faults(client.empty, shape=8),
            *faults(client.attach),
            *faults(client.status),
            *faults(client.reload, check_only=True),
            *faults(probe.process, data=b""),
            *faults(probe.submit, data=b""),
            *faults(partial(session.infer, "pid")),
            *faults(probe.reset),
            *faults(session.set_option, option=1),
            *faults(session.get_option, option=1),
            *faults(close),
            *faults(buffer.array),
            *faults(buffer.view, offset=0, length=1),
            *faults(buffer.wait_returned),
            *faults(decode),
            *faults(dump.read_layer),
            *faults(capture, session=session),
        ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (Service, "models", 5),
        (Service, "models", [None]),
        (Service, "config", 5),
        (Service, "config", {"engines": STRANGER}),
        (npu.Codegen, "client", None),
    ],
)
def test_what_would_start_a_process(call, name, value):
    with pytest.raises(TypeError, match=name):
        call(**{name: value})


def test_the_compiler(client):
    with npu.Codegen(client) as codegen:
        found = [*faults(codegen.npu_encode_bias, bias=1, scale=1, shift=1)]
        with pytest.raises(TypeError, match="model must be"):
            codegen.compile("model.tflite", "ethos-u55-128")
    assert not found, "\n".join(found)


def test_the_calls_of_the_ai_engine(service):
    info, output = aie.ClientInfo(), aie.DataInfo()
    good = {"config_info": aie.ConfigInfo(dir=service.dir), "client_info": info, "callback": None}
    good |= {"algorithm_info": aie.AlgorithmInfo(algorithm_type=7, algorithm_version=1)}
    good |= {"input_info": None, "output_info": output, "option_type": 1, "length": 8}

    def code_of(call, **wrong):
        given = {name: good[name] for name in inspect.signature(call).parameters}
        return call(**given | wrong)

    assert code_of(aie.aie_client_init) == code_of(aie.aie_client_prepare) == 0
    for name in ("init", "prepare", "sync_process", "set_option", "get_option", "alloc", "release"):
        call = getattr(aie, f"aie_client_{name}")
        for argument in inspect.signature(call).parameters:
            assert code_of(call, **{argument: STRANGER}) == aie.RetCode.INVALID_PARAM, argument
            assert argument.removesuffix("_type") in aie.last_error()
    assert code_of(aie.aie_client_destroy) == 0


def test_the_operators():
    numbers = {"scalar": 2, "src_shape": [8], "type_size": 2, "mean": 1, "std": 2, "scale": 0.5}
    whole = {"quantize": "dst", "dequantize": "src", "topk": "dst_index"}
    found = []
    for call in [*map(partial(getattr, ops), ops.__all__), ops.basic.axpy, ops.basic.exp]:
        if inspect.isroutine(call):
            good = {
                name: numbers.get(name)
                or np.ones(64, "int8" if whole.get(call.__name__) == name else "float32")
                for name, each in inspect.signature(call).parameters.items()
                if each.default is each.empty and "VAR" not in each.kind.name
            }
            call(**good)
            found += faults(call, **good)
    assert not found, "\n".join(found)
