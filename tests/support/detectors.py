"""Detectors that give the same boxes for any picture, in each family's own form, and metadata."""

import json
import zipfile

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.support.tflite import Graph

WIDTH, HEIGHT = 64, 32
CELLS = 8 * 4 + 4 * 2 + 2 * 1

# In the input's pixels: left, top, right, bottom, score and class. The first hides the third.
THINGS = np.array(
    [
        (16, 4, 32, 20, 0.9, 1),
        (36, 8, 48, 28, 0.6, 0),
        (17, 4, 33, 20, 0.5, 1),
        (20, 2, 40, 9, 0.1, 0),
    ]
)


def yolo_output(family, classes=2, fractions=False):
    things = THINGS / [*((WIDTH, HEIGHT) * 2 if fractions else [1] * 4), 1, 1]
    if family == "end-to-end":
        faint = np.tile(things[3], (20, 1))
        return np.vstack([things[:2], faint])[None]
    table = np.zeros((3 * CELLS, 5 + classes) if family == "yolov5" else (CELLS, 4 + classes))
    for row, (left, top, right, bottom, score, kind) in zip(table[3::5], things, strict=False):
        row[:4] = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        row[4] = score / 0.9 if family == "yolov5" else 0
        row[int(kind) % classes - classes] = 0.9 if family == "yolov5" else score
    return (table if family == "yolov5" else table.T)[None]


def constant_tflite(path, *outputs, scale=None):
    """With `scale`, it is int8 on both sides."""
    graph, dtype, results = Graph(), "int8" if scale else "float32", []
    form = {"scale": scale, "zero_point": -128} if scale else {}
    x = graph.tensor("x", [1, HEIGHT, WIDTH, 3], dtype, **form and {**form, "scale": 1 / 255})
    for at, output in enumerate(map(np.asarray, outputs)):
        value = np.rint(output / scale - 128) if scale else output
        stored = graph.tensor(f"stored{at}", [output.size], dtype, value, **form)
        shape = graph.tensor(f"shape{at}", [output.ndim], "int32", output.shape)
        results.append(graph.tensor(f"y{at}", output.shape, dtype, **form))
        graph.operator("RESHAPE", [stored, shape], results[-1:])
    return graph.save(path, [x], results)


def constant_onnx(path, output, free=False, shape=(1, 3, HEIGHT, WIDTH), **notes):
    make, value = onnx.helper, onnx.numpy_helper.from_array(np.float32(output), "stored")
    given = ("batch", 3, "height", "width") if free else shape
    taken = ("batch", "rows", "columns") if free else output.shape
    nodes = [make.make_node("Identity", ["stored"], ["y"])]
    x, y = (make.make_tensor_value_info(n, 1, s) for n, s in (("x", given), ("y", taken)))
    model = make.make_model(
        make.make_graph(nodes, "g", [x], [y], [value]),
        opset_imports=[make.make_opsetid("", 17)],
        ir_version=9,
    )
    make.set_model_props(model, {key: str(text) for key, text in notes.items()})
    onnx.save(model, path)
    return path


def ssd(path, order):
    """With TFLite's own operator. `order` has the model's outputs by their place in that."""
    graph, count = Graph(), len(THINGS)
    x = graph.tensor("x", [1, HEIGHT, WIDTH, 3], "uint8", scale=1 / 128, zero_point=128)
    starts, ends = THINGS[:, 1::-1] / (HEIGHT, WIDTH), THINGS[:, 3:1:-1] / (HEIGHT, WIDTH)
    scores = np.eye(3)[THINGS[:, 5].astype(int) + 1] * THINGS[:, 4:5]  # after the background's
    inputs = [
        graph.tensor("offsets", [1, count, 4], value=np.zeros((count, 4))),
        graph.tensor("scores", [1, count, 3], value=scores),
        graph.tensor("anchors", [count, 4], value=np.hstack([(starts + ends) / 2, ends - starts])),
    ]
    outputs = [graph.tensor(f"y{at}", []) for at in range(4)]
    options = {f"{axis}_scale": 1.0 for axis in "xywh"} | {"max_classes_per_detection": 1}
    options |= {"nms_score_threshold": 0.01, "nms_iou_threshold": 0.6}
    options |= {"max_detections": 10, "num_classes": 2}
    operator = graph.operator("TFLite_Detection_PostProcess", inputs, outputs)
    operator.customOptions = list(flexbuffers.Dumps(options))
    return graph.save(path, [x], [outputs[at] for at in order])


def with_notes(path, **notes):
    """As Ultralytics adds them to a TFLite file."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", json.dumps({"stride": 32, **notes}))
    return path


def with_metadata(path, labels, mean=(), std=()):
    """By the slots of tflite-support's metadata_schema.fbs."""
    builder = flatbuffers.Builder()

    def table(offsets, numbers=()):
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, number in dict(numbers).items():
            builder.PrependInt8Slot(slot, number, 0)
        return builder.EndObject()

    def vector(*items):
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    scaling = {at: builder.CreateNumpyVector(np.float32(x)) for at, x in enumerate((mean, std))}
    given = table({4: vector(table({1: table(scaling)}, {0: 1}))})
    files = [table({0: builder.CreateString(n)}, {2: t}) for n, t in (("a.md", 1), ("b.txt", 2))]
    main = table({2: vector(given), 3: vector(table({6: vector(*files)}))})
    builder.Finish(table({3: vector(main)}), b"M001")

    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    model.metadata, stored = [schema.MetadataT()], schema.BufferT()
    model.metadata[0].name, model.metadata[0].buffer = "TFLITE_METADATA", len(model.buffers)
    stored.data = np.frombuffer(builder.Output(), np.uint8)
    model.buffers.append(stored)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a.md", "About this model")
        archive.writestr("b.txt", labels)
    return path
