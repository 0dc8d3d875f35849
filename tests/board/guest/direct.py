"""Writes what each model answers on this board when its runtime is called without inferd."""

from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter


def run_onnx(model, tensor):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return session.run(None, {session.get_inputs()[0].name: tensor})


def run_tflite(model, tensor):
    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], tensor)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


for model in Path("/srv/cases").glob("*/model.*"):
    run = run_onnx if model.suffix == ".onnx" else run_tflite
    outputs = run(model, np.load(model.with_name("input.npy")))
    model.with_name("expected").write_bytes(b"".join(each.tobytes() for each in outputs))
