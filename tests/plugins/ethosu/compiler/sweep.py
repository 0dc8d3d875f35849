"""Runs folders of public models on the emulator, and compares every output with an oracle.

    python -m tests.plugins.ethosu.compiler.sweep --oracle PYTHON FOLDER_OR_MODEL...

PYTHON has `ai-edge-litert==1.2.0` and `tflite-micro`. Later versions of LiteRT round a fully
connected layer otherwise than the NPU. TFLite Micro takes the models that have state, and those
that LiteRT refuses. A vendor's build, NAME_vela.tflite, is compared with NAME.tflite beside it.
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
