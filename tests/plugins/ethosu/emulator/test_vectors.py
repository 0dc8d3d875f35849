"""Real models against recorded outputs."""

import subprocess
import sys

import numpy as np
import pytest

from inferd.sdk import LoadFailed
from inferd.sdk.npu import ACCELERATORS

MODELS = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"]


def assert_matches(model, vectors):
    with np.load(vectors) as stored:
        inputs = [stored[f"in{at}"] for at in range(len(model.inputs))]
        outputs = [stored[f"out{at}"] for at in range(len(model.outputs))]
    assert len(inputs[0])
    for case, given in enumerate(zip(*inputs, strict=True)):
        for result, expected in zip(model.run(given), outputs, strict=True):
            np.testing.assert_array_equal(result, expected[case], strict=True)


# Each accelerator, and each model, meets both optimisations.
@pytest.mark.parametrize(
    ("name", "accelerator", "optimise"),
    [(MODELS[at % 4], ACCELERATORS[at % 6], ("Performance", "Size")[at // 6]) for at in range(12)],
)
def test_a_real_model_is_exact(on_npu, data, name, accelerator, optimise):
    model = on_npu(data / f"models/{name}.tflite", accelerator, vela={"optimise": optimise})
    assert model.backend == "ethos-u"
    assert_matches(model, data / f"vectors/random/{name}.npz")


def test_single_operators_are_exact(on_npu, data):
    refused = []
    for at, path in enumerate(sorted(data.glob("ops/*.tflite"))):
        try:
            model = on_npu(path, ACCELERATORS[at % 6])
        except LoadFailed:
            refused.append(path.stem)
        else:
            assert_matches(model, data / f"vectors/random/{path.stem}.npz")
    assert refused == ["test_exp_int8", "test_mean_int8", "test_split_int8"]  # by Vela


@pytest.mark.parametrize("build", ["u55/model_u55_128", "u55/model_u55_256", "u85/model_u85_256"])
@pytest.mark.parametrize("pair", ["u55", "u85"])
def test_vectors_that_boards_are_checked_with(on_npu, data, build, pair):
    folder = data / "golden/kws_cnn_small"
    model = on_npu(folder / f"{build}_vela.tflite")
    shape = [size or 1 for size in model.inputs[0].shape]
    (result,) = model.run([np.fromfile(folder / pair / "input.bin", "int8").reshape(shape)])
    assert result.tobytes() == (folder / pair / "expected.bin").read_bytes()


@pytest.mark.parametrize("options", [["--debug-force-legacy-core"], ["--cop-format=COP2"]])
def test_other_forms_of_velas_output(on_npu, data, tmp_path, options):
    """Vendors' copies of Vela have its older core."""
    command = [sys.executable, "-m", "ethosu.vela", data / "models/kws_ref_model.tflite", *options]
    subprocess.run([*command, "--output-dir", tmp_path], check=True, capture_output=True)
    model = on_npu(tmp_path / "kws_ref_model_vela.tflite")
    assert_matches(model, data / "vectors/random/kws_ref_model.npz")
