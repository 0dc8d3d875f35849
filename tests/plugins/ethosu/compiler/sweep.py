"""Runs folders of public models on the emulator, and compares every output with an oracle.

    python -m tests.plugins.ethosu.compiler.sweep --oracle PYTHON FOLDER_OR_MODEL...

PYTHON has `ai-edge-litert==1.2.0` and `tflite-micro`. Later versions of LiteRT round a fully
connected layer otherwise than the NPU. TFLite Micro takes the models that have state, and those
that LiteRT refuses. A vendor's build, NAME_vela.tflite, is compared with NAME.tflite beside it.

    python -m venv oracle && oracle/bin/pip install --pre ai-edge-litert==1.2.0 tflite-micro pyyaml

These are the public models that docs/ethos-u.md counts, with Vela 5.2.0:

    mlcommons/tiny               ad01_int8, kws_ref_model, str_ww_ref_model, vww_96_int8, both int8
                                 ResNets
    tensorflow/tflite-micro      dtln, hello_world_int8, both keyword_scrambled, person_detect,
                                 micro_speech_quantized, micro_speech_lstm, trained_lstm_int8, the
                                 MobileNet v2 from PyTorch, and 127 layers of SEANet
    google-coral/test_data       DeepLab v3 dm05, MoveNet Lightning, keras_lstm_mnist_ptq,
                                 split_concat, MobileNet v1 0.5, two MobileNet v2
    tensorflow/tflite-support    SSD MobileNet v1, MobileNet v1 0.25
    OHF-Voice/pymicro-wakeword   alexa, hey_jarvis, hey_mycroft, okay_nabu
    AmbiqAI/vela_example_generator
                                 ad_medium_int8, kws_micronet_m, resnet_v1_8_32_tfs_int8,
                                 rnnoise_INT8
    emza-vs/ModelZoo             SSD slim, YOLO-Fastest 320
    HimaxWiseEyePlus/YOLOv8_on_WE2
                                 YOLOv8n 192

The vendors' builds are three YOLOv8n and person_detect, each on the U55 that it was built for.
Another 18 from Himax and Nuvoton run, with no source to compare with. Random inputs do not move
the outputs of DeepLab, hey_jarvis or keyword_scrambled, so those three prove little.

keyword_scrambled_8bit is refused: its SVDF stays on the CPU, and has a state of int8, with which
LiteRT corrupts its own memory. Of six SEANet layers Vela puts nothing on a U55 or a U65, and it
crashes on one of them for the U85.
"""

import pickle
import subprocess
from collections import Counter
from pathlib import Path

import click
import numpy as np

from inferd.plugins.ethosu.compiler.vela import read_model
from inferd.plugins.ethosu.device.compiled import programs, shape_of
from inferd.sdk import Client, InferdError, Service

PATIENCE = 1800.0
SETTINGS = {
    "device": "ethos-u-emulator",
    "heuristics": {"heuristic::litert-reference::*": 200},
    "load_timeout": PATIENCE,
    "hang_timeout": PATIENCE,
}

ORACLE = """
import pickle, sys
path, micro, count, runs = pickle.load(sys.stdin.buffer)
if micro:
    from tflite_micro.python.tflite_micro.runtime import Interpreter
    model = Interpreter.from_file(path, arena_size=2**26)
    put, get = (lambda at, x: model.set_input(x, at)), model.get_output
else:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType
    model = Interpreter(path, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    model.allocate_tensors()
    put = lambda at, x: model.set_tensor(model.get_input_details()[at]["index"], x)
    get = lambda at: model.get_tensor(model.get_output_details()[at]["index"])
results = []
for inputs in runs:
    for at, x in enumerate(inputs):
        put(at, x)
    model.invoke()
    results.append([get(at).copy() for at in range(count)])
pickle.dump(results, sys.stdout.buffer)
"""


def noise(random, tensor, share):
    dtype, shape = np.dtype(tensor.spec.dtype), shape_of(tensor)
    if dtype.kind == "f":
        return random.normal(0, share, shape).astype(dtype)
    limits, zero = np.iinfo(dtype), tensor.spec.zero_point
    values = zero + share * random.uniform(limits.min - zero, limits.max - zero, shape)
    return np.asarray(values).round().astype(dtype)


def expected(oracle, path, graph, runs):
    for micro in dict.fromkeys([graph.stateful, True]):
        order = pickle.dumps((str(path), micro, len(graph.outputs), runs))
        done = subprocess.run([oracle, "-c", ORACLE], input=order, capture_output=True)
        if not done.returncode:
            return pickle.loads(done.stdout)
    return None


def outcome(client, engine, runs, right):
    try:
        with client.prepare(engine) as session:
            results = [session.infer(*inputs) for inputs in runs]
    except InferdError as error:
        return "refused", str(error)[:300]
    results = [each if isinstance(each, tuple | list) else [each] for each in results]
    if right is None:
        return "runs", "with no oracle"
    pairs = [pair for run in zip(results, right, strict=True) for pair in zip(*run, strict=True)]
    errors = np.concatenate([np.abs(a.ravel().astype(float) - b.ravel()) for a, b in pairs])
    if errors.any():
        return "differs", f"in {np.count_nonzero(errors)} of {errors.size}, by {errors.max():g}"
    varies = len({b"".join(each.tobytes() for each in run) for run in right}) > 1
    return "exact", "" if varies else "but these inputs all give the same outputs"


@click.command(help=__doc__)
@click.argument("places", nargs=-1, type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--oracle", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--accelerator", "accelerators", multiple=True)
def sweep(places, oracle, accelerators):
    accelerators = accelerators or ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
    paths = [p for at in places for p in (sorted(at.rglob("*.tflite")) if at.is_dir() else [at])]
    oracle, totals = oracle.absolute(), Counter()
    for path in paths:
        graph, random = read_model(path.read_bytes()), np.random.default_rng(17)
        shares = (0.5, 1, 0.1) * (5 if graph.stateful else 1)
        runs = [[noise(random, tensor, share) for tensor in graph.inputs] for share in shares]
        right = expected(oracle, path.with_name(path.name.replace("_vela.", ".")), graph, runs)
        settings = {"model": path, **SETTINGS, **({"state": "keep"} if graph.stateful else {})}
        engines = {name: {"accelerator": name, **settings} for name in accelerators}
        engines = {"compiled": settings} if programs(graph) else engines
        with Service(config={"engines": engines}) as service:
            for engine in engines:
                with Client(service.dir, timeout=PATIENCE) as client:
                    word, details = outcome(client, engine, runs, right)
                totals[engine, word] += 1
                click.echo(f"{path.name}  {engine}  {word} {details}")
    for (target, word), count in sorted(totals.items()):
        click.echo(f"{target}: {count} {word}")


if __name__ == "__main__":
    sweep()
