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

from inferd.runtime.server.usage import cpu_seconds
from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, helper, pids_of, skip
from inferd.tools.bench.pages import Footprint, footprint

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

DAEMONS = 3  # that are dealt the ten models in turn, so that each links both runtimes
CALLS = 24  # of each model, since a runtime takes more memory at the second
SETTLING = 1.0  # seconds, in which a template that only a shared worker has needed ends

_ALONE = "one plain process"
_WAYS = {"a process each": None, "one shared worker": "all"}  # with the engines' `process`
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
        for _ in range({CALLS}):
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
        for _ in range({CALLS}):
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
    for _ in range({CALLS}):
        outputs = digest(session.infer_named(*inputs).values())
    digests.append(outputs)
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
    yield from _tiny(settings.data / TINY)
    yield from _ten(settings.data / "public")
    if not (large := settings.data / LARGE).exists():
        skip("the figures for a large model", f"there is no {large}")
        return
    yield from (figures := list(_compare("MiniLM", [large])))
    added = _served([large], workers=2)[0].total - _served([large])[0].total
    yield Figure("a second MiniLM worker", added, "MB", None, _ALONE, figures[0].baseline)


def _tiny(model: Path) -> Iterator[Figure]:
    for way, process in _WAYS.items():
        one, many = (_served([model] * count, process=process)[0].total for count in (1, 11))
        if process is None:
            yield Figure("memory with one tiny model", one, "MB")
        yield Figure(f"one more tiny engine, {way}", (many - one) / 10, "MB")


def _ten(folder: Path) -> Iterator[Figure]:
    files = [folder / each for each in TEN]
    daemons = _plain(*(files[first::DAEMONS] for first in range(DAEMONS)))[0]
    (alone, expected), against = _plain(files), ("three plain daemons", daemons.unevictable)
    differing = 0
    for way, process in _WAYS.items():
        served, digests = _served(files, process=process)
        differing += _differing(digests, expected)
        yield Figure(f"ten models, {way}", served.beside(alone), "MB", None, _ALONE, alone.total)
        yield Figure(f"ten models, {way}, unevictable", served.unevictable, "MB", None, *against)
    yield Figure("outputs that differ from the plain ones, with ten models", differing, "")


def _compare(what: str, files: Sequence[Path]) -> Iterator[Figure]:
    (alone, expected), (served, digests) = _plain(files), _served(files)
    yield Figure(f"memory with {what}", served.beside(alone), "MB", None, _ALONE, alone.total)
    differing = _differing(digests, expected)
    yield Figure(f"outputs that differ from the plain ones, with {what}", differing, "")


def _differing(digests: Sequence[Any], expected: Sequence[Any]) -> int:
    return sum(ours != theirs for ours, theirs in zip(digests, expected, strict=True))


def _plain(*groups: Sequence[Path]) -> tuple[Footprint, list[Any]]:
    """Run each group of models in a process that links the runtimes."""
    with ExitStack() as stack:
        children = [stack.enter_context(helper(_PLAIN, *files)) for files in groups]
        digests = [digest for child in children for digest in _answer(child)]
        return footprint(child.pid for child in children), digests


def _served(files: Sequence[Path], **settings: Any) -> tuple[Footprint, list[Any]]:
    """Measure the service when each worker has answered, and has a session."""
    engines = {f"e{at}": {"model": file, **settings} for at, file in enumerate(files)}
    calls = [each for name in engines for each in (name, engines[name]["model"])]
    with (
        Service(config={"engines": engines}) as service,
        helper(_CALLER, service.dir, *calls * settings.get("workers", 1)) as caller,
    ):
        digests = _answer(caller)
        time.sleep(SETTLING)
        return _footprint(service), digests


def _footprint(service: Service) -> Footprint:
    with Client(service.dir) as client:
        sealed = sum(each["sealed"] for each in client.status()["engines"].values())
    return footprint(pids_of(service), sealed)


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
            memory = _footprint(service).total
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
