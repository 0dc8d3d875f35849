"""Triton's `generate` and `generate_stream`."""

import json
import time
from pathlib import Path

import pytest

from inferd.sdk import Client, InvalidInput, Service
from inferd.tools.gateway.generate import Generation
from tests.support import wait_until
from tests.tools.gateway.test_gateway import config, start

HEAD = {"model_name": "writer", "model_version": "1"}

either = pytest.mark.parametrize("endpoint", ["generate", "generate_stream"])


@pytest.fixture(scope="module")
def gateway():
    engines = config(writer={"plugin": "writer"}, shouter={"plugin": "shouter"})
    with Service(config=engines) as service, start(service.dir, "--max-body=1") as gateway:
        yield gateway


def generate(gateway, text, endpoint="generate", model="writer", **rest):
    return gateway.ask(f"/v2/models/{model}/{endpoint}", {"text_input": text, **rest})


def events(gateway, text, **rest):
    status, body = generate(gateway, text, "generate_stream", **rest)
    *blocks, end = body.split("\n\n")
    assert (status, end) == (200, "")
    assert all(each.startswith("data: ") and len(each.splitlines()) == 1 for each in blocks)
    return [json.loads(each.removeprefix("data: ")) for each in blocks]


def test_generate_gives_the_whole_text(gateway):
    assert generate(gateway, "a b c") == (200, {**HEAD, "text_output": "abc"})
    answer = generate(gateway, "", model="writer/versions/1", id="42")
    assert answer == (200, {"id": "42", **HEAD, "text_output": ""})


def test_generate_stream_gives_an_event_for_each_text(gateway):
    expected = [{"id": "42", **HEAD, "text_output": each} for each in ("a", "é\n\ndata: \r")]
    assert events(gateway, "a lines", id="42") == expected
    assert events(gateway, "") == []


def test_a_plugin_that_does_not_stream_gives_one_text(gateway):
    assert generate(gateway, "hi", model="shouter")[1]["text_output"] == "HI"
    assert [each["text_output"] for each in events(gateway, "hi", model="shouter")] == ["HI"]


def test_parameters_and_other_properties_reach_the_plugin_as_one_map(gateway):
    assert generate(gateway, "parameters", parameters={})[1]["text_output"] == "[]"
    _, answer = generate(gateway, "parameters", parameters={"stream": False, "k": 0.5}, stop=["."])
    assert json.loads(answer["text_output"]) == [{"stop": ["."], "stream": False, "k": 0.5}]


@either
@pytest.mark.parametrize(
    ("text", "model", "status", "cause"),
    [
        ("refuse", "writer", 400, "as told"),
        (None, "writer", 400, "text_input"),
        ("number", "writer", 500, "gave int, not text"),
        ("a", "nobody", 404, "no engine 'nobody'"),
        ("a", "npu-codegen", 404, "no engine"),
        ("a", "writer/versions/2", 404, "has version 1"),
    ],
)
def test_an_error_before_any_text_has_its_status(gateway, endpoint, text, model, status, cause):
    got, answer = generate(gateway, text, endpoint, model)
    assert (got, cause in answer["error"]) == (status, True), answer


def test_a_later_error_is_the_last_event_or_the_whole_answer(gateway):
    first, last = events(gateway, "a refuse b")
    assert (first["text_output"], [*last], "as told" in last["error"]) == ("a", ["error"], True)
    assert generate(gateway, "a refuse b") == (400, last)


def test_generate_gathers_no_more_than_max_body(gateway):
    status, answer = generate(gateway, "endless")
    assert (status, "--max-body" in answer["error"]) == (503, True)


@either
@pytest.mark.parametrize("before", ["", "a"])
def test_a_caller_that_hangs_up_cancels(gateway, endpoint, before, tmp_path):
    waiting = tmp_path / "waiting"
    with gateway.connect() as connection:
        body = json.dumps({"text_input": f"{before} {waiting}"})
        connection.request("POST", f"/v2/models/writer/{endpoint}", body)
        wait_until(waiting.exists)
        if before and endpoint == "generate_stream":  # its text comes while the plugin runs
            with connection.getresponse() as response:
                assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
                assert json.loads(response.readline()[6:])["text_output"] == "a"
    wait_until(lambda: not waiting.exists(), timeout=8)  # before `hang_timeout` would end it
    assert generate(gateway, "free")[1]["text_output"] == "free"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "truncated"),
        (b"[]", "Expected `object`"),
        (b"{}", "text_input"),
        (b'{"text_input": "\xff"}', "not a generate request"),
        (b'{"text_input": "", "parameters": {"a": {}}}', "parameters"),
        (b'{"text_input": "", "parameters": {"a": 1}, "a": 2}', "given twice"),
        (b'{"text_input": "", "a": ' + b"[" * 9999, "not a generate request"),
        (json.dumps(dict.fromkeys(["text_input", *range(300)], "")).encode(), "256"),
        (b" " * 2**23, "at most 4194304 bytes"),
    ],
    ids=range(9),
)
def test_a_malformed_request_is_refused_with_its_cause(body, cause):
    with pytest.raises(InvalidInput, match=cause):
        Generation(bytearray(body))


def test_versions_follow_a_reload(tmp_path):
    source = (Path(__file__).parent / "plugins/writer.py").read_text()
    (plugin := tmp_path / "writer.py").write_text(source)
    settings = {"plugin_path": [tmp_path], "engines": {"it": {"plugin": "writer"}}}
    with (
        Service(config=settings) as service,
        Client(service.dir) as client,
        start(service.dir) as gateway,
    ):
        assert generate(gateway, "a", model="it")[1]["model_version"] == "1"
        plugin.write_text(source.replace("version=1", "version=22"))
        client.reload()
        assert generate(gateway, "a", model="it/versions/1")[0] == 404
        assert generate(gateway, "a", model="it")[1]["model_version"] == "22"


def test_a_stream_that_waits_for_its_turn_holds_up_no_inference():
    with (
        Service(config=config(it={"plugin": "ticker"})) as service,
        Client(service.dir) as client,
        start(service.dir) as gateway,
        gateway.connect() as running,
        gateway.connect() as waiting,
    ):
        for each in (running, waiting):
            each.request("POST", "/v2/models/it/generate_stream", '{"text_input": ""}')
        wait_until(lambda: client.status()["engines"]["it"]["queued"] == 1)
        x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
        body = {"inputs": [x], "parameters": {"timeout": 10_000_000}}
        assert gateway.ask("/v2/models/it/infer", body)[0] == 200


def test_a_stream_that_is_being_read_outlasts_the_timeout():
    with (
        Service(config=config(it={"plugin": "writer", "preload": True})) as service,
        start(service.dir, "--timeout=3") as gateway,
        gateway.connect() as connection,
    ):
        connection.request("POST", "/v2/models/it/generate_stream", '{"text_input": "endless"}')
        with connection.getresponse() as response:
            for _ in range(200):  # more slowly than the plugin writes
                assert response.read(400_000)
                time.sleep(0.02)
