"""What the service costs in memory, against one plain process that runs the same models."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from inferd.runtime.server.usage import cpu_seconds, share_of
from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, helper, pids_of, skip

TINY = "models/kws_ref_model.tflite"
LARGE = "all-MiniLM-L6-v2/onnx/model.onnx"

TEN = (
    "vision/mobilenet_v2_1.0_224_quant.tflite",
    "vision/movenet_single_pose_lightning_ptq.tflite",
    "vision/yolov8n_192.tflite",
    "vision/fastestdet.onnx",
    "voice/okay_nabu.tflite",
    "voice/alexa.tflite",
    "voice/silero_vad.onnx",
    "voice/melspectrogram.onnx",
    "voice/embedding_model.onnx",
    "voice/alexa_v0.1.onnx",
)

# For inputs whose shape the model leaves open. Any other open dimension is 1.
SHAPES = {
    "silero_vad": {"input": (1, 576), "state": (2, 1, 128), "sr": ()},
    "melspectrogram": {"input": (1, 1280)},
    "model": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128)),
}

_ALONE = "one plain process"
_CONFIG = {"engines": {"probe": {"plugin": "probe"}}}

_FIRST_ANSWER = f"""
from inferd.sdk import Client, Service
with Service(config={_CONFIG}) as service, Client(service.dir) as client:
    client.prepare("probe").process(b"x").free()
    print(flush=True)
"""

# Both sides print a digest of their outputs, and then hold still.
_INPUTS = f"""
import sys, zlib
from pathlib import Path
import numpy as np

def made_up(file, name, dtype, shape):
    shape = {SHAPES}.get(Path(file).stem, {{}}).get(name, shape)
    shape = [size if isinstance(size, int) else 1 for size in shape]
    return np.full(shape, 16000 if name == "sr" else 1, dtype)

def digest(outputs):
    return sorted(zlib.crc32(each.tobytes()) for each in outputs)
"""

_PLAIN = f"""{_INPUTS}
kept, digests = [], []
for file in sys.argv[1:]:
    if file.endswith(".tflite"):
        from ai_edge_litert.interpreter import Interpreter
        kept.append(model := Interpreter(file, num_threads=1))
        model.allocate_tensors()
        for each in model.get_input_details():
            value = made_up(file, each["name"], each["dtype"], each["shape"].tolist())
            model.set_tensor(each["index"], value)
        model.invoke()
        outputs = [model.get_tensor(each["index"]) for each in model.get_output_details()]
    else:
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        kept.append(model := onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]))
        types = {{"tensor(float)": "float32", "tensor(int64)": "int64"}}
        specs = model.get_inputs()
        fed = {{x.name: made_up(file, x.name, types[x.type], x.shape) for x in specs}}
        outputs = model.run(None, fed)
    digests.append(digest(outputs))
print(digests, flush=True)
sys.stdin.read()
"""

_CALLER = f"""{_INPUTS}
from inferd.sdk import Client
client, kept, digests = Client(sys.argv[1]), [], []
for name, file in zip(sys.argv[2::2], sys.argv[3::2]):
    kept.append(session := client.prepare(name, timeout=120))
    inputs = [made_up(file, each.name, each.dtype, each.shape) for each in session.inputs]
    digests.append(digest(session.infer_named(*inputs).values()))
print(digests, flush=True)
sys.stdin.read()
"""


def measure(settings: Settings) -> Iterator[Figure]:
    yield from _idle(settings)
    if settings.own_model is not None:
        yield from _compare(settings.own_model.stem, [settings.own_model])
        return
    if settings.data is None:
        skip("the figures for models", "give --model or --data")
        return
    tiny = settings.data / TINY
    one, many = (_served([tiny] * count)[0] for count in (1, 11))
    yield Figure("memory with one tiny model", one, "MB")
    yield Figure("one more engine with a tiny model", (many - one) / 10, "MB")
    yield from _compare("ten models", [settings.data / "public" / each for each in TEN])
    if not (large := settings.data / LARGE).exists():
        skip("the figures for a large model", f"there is no {large}")
        return
    yield from (figures := list(_compare("MiniLM", [large])))
    added = _served([large], workers=2)[0] - figures[0].value
    yield Figure("a second MiniLM worker", added, "MB", None, _ALONE, figures[0].baseline)


def _memory(client: Client) -> float:
    """In MB, as `inferd status` counts it."""
    return int(client.status()["memory"]) / 1e6


def _compare(what: str, files: Sequence[Path]) -> Iterator[Figure]:
    with helper(_PLAIN, *files) as plain:
        expected = _answer(plain)
        alone = share_of(plain.pid) / 1e6
    served, digests = _served(files)
    yield Figure(f"memory with {what}", served, "MB", None, _ALONE, alone)
    differing = sum(ours != theirs for ours, theirs in zip(digests, expected, strict=True))
    yield Figure(f"outputs that differ from that process's, with {what}", differing, "")


def _served(files: Sequence[Path], workers: int = 1) -> tuple[float, list[Any]]:
    """The service's memory when each worker has answered, and has a session."""
    engines = {f"e{at}": {"model": file, "workers": workers} for at, file in enumerate(files)}
    calls = [each for name in engines for each in (name, engines[name]["model"])] * workers
    with ExitStack() as stack:
        service = stack.enter_context(Service(config={"engines": engines}))
        digests = _answer(stack.enter_context(helper(_CALLER, service.dir, *calls)))
        return _memory(stack.enter_context(Client(service.dir))), digests


def _answer(child: "subprocess.Popen[str]") -> list[Any]:
    assert child.stdout is not None
    if not (line := child.stdout.readline()):
        raise subprocess.CalledProcessError(child.wait(), "a helper of the benchmark")
    return list(json.loads(line))


def _idle(settings: Settings) -> Iterator[Figure]:
    with Service(config=_CONFIG) as service, Client(service.dir) as client:
        with client.prepare("probe") as session:
            session.process(b"x").free()
            pids, seconds = pids_of(service), settings.count(100) / 10
            time.sleep(1.5)
            before = sum(map(cpu_seconds, pids))
            time.sleep(seconds)
            busy = (sum(map(cpu_seconds, pids)) - before) / seconds
            memory = _memory(client)
        yield Figure("memory with a plugin that has no model", memory, "MB")
        yield Figure("idle with a session open, CPU", busy * 100, "%")
    pairs = [
        (until_line(_FIRST_ANSWER), until_line("import numpy, zmq; print(flush=True)"))
        for _ in range(settings.count(9))
    ]
    ours, imports = map(median, zip(*pairs, strict=True))
    against = "import numpy, zmq"
    yield Figure("start to first answer", ours, "ms", None, against, imports)


def until_line(code: str) -> float:
    """Milliseconds from starting a Python to its first line of output."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        if not child.stdout.readline():
            raise subprocess.CalledProcessError(child.wait(), code)
        return (time.perf_counter() - start) * 1000
