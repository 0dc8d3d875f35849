"""Public models give, through the service, exactly what they give in the caller's own process."""

import json
from contextlib import ExitStack

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from inferd.sdk import Service, encode
from tests.support import inferd, wait_until
from tests.support.rig import script
from tests.support.tflite import run_in_process

CLIENT = """
import numpy as np
(cases,) = decode(open(sys.argv[2], "rb").read())
with Client(dir) as client:
    engines = {engine for engine, _, _ in cases}
    sessions = {(e, c): client.prepare(e, channel=c) for e in engines for c in ("zmq", "lane")}
    print("ready")
    input()
    same = 0
    for engine, inputs, (expected,) in cases:
        for channel in ("zmq", "lane"):
            got = sessions[engine, channel].infer(*inputs)
            same += got.dtype == expected.dtype and np.array_equal(got, expected)
    del got
    print(same)
    input()
"""


def tflite_cases(model, random):
    (detail,) = Interpreter(model_path=str(model)).get_input_details()
    for _ in range(5):
        x = random.integers(-128, 128, detail["shape"]).astype(detail["dtype"])
        yield model.stem, [x], run_in_process(model, x)


def onnx_cases(model, random):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    for shape in ((1, 7), (3, 40)):
        ids = random.integers(1000, 20000, shape)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        yield model.stem, [feed], session.run(None, feed)


def test_four_clients_at_once_get_exact_outputs_and_leave_no_buffer(data, tmp_path):
    from huggingface_hub import close_session, hf_hub_download

    minilm = tmp_path / "minilm.onnx"
    minilm.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    close_session()
    models = sorted(data.glob("models/*.tflite"))
    assert len(models) == 4
    with Service([*models, minilm]) as service, ExitStack() as stack:
        clients = []
        for seed in range(4):  # each has inputs of its own, so a crossed answer would show
            random = np.random.default_rng(seed)
            cases = [case for model in models for case in tflite_cases(model, random)]
            cases += onnx_cases(minilm, random)
            (file := tmp_path / f"cases{seed}").write_bytes(encode(cases))
            clients.append(stack.enter_context(script(CLIENT, service.dir, file)))
        assert [client.stdout.readline() for client in clients] == ["ready\n"] * 4
        for client in clients:
            print(file=client.stdin, flush=True)
        assert [int(client.stdout.readline()) for client in clients] == [2 * len(cases)] * 4

        def status():
            return json.loads(inferd("status", "--json", "--dir", service.dir).stdout)

        wait_until(lambda: status()["buffers"]["live"] == 0)
        assert status()["engines"]["minilm"]["sessions"] == 8  # the clients are all still there
