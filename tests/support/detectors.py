"""Detectors that give the same boxes for any picture, in each family's own form, and metadata."""

import json
import zipfile

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from inferd.sdk.vision import to_frame
from tests.support.tflite import Graph

WIDTH, HEIGHT = 64, 32
PICTURE = {"x": ("float32", (1, 3, HEIGHT, WIDTH))}  # the inputs of an ONNX model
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

# Padded, it has a tenth of its size, and 16 pixels of the input on either side.
SQUARE = to_frame(np.zeros((320, 320), "uint8"))
PADDED = (THINGS[:, :4] - [16, 0, 16, 0]) * 10
STRETCHED = THINGS[:, :4] * [5, 10, 5, 10]


def assert_finds(found, boxes, class_ids=(1, 0), within=0.01):
    assert [each.class_id for each in found] == list(class_ids)
    np.testing.assert_allclose([each.box for each in found], boxes[:2], atol=within)
    np.testing.assert_allclose([each.score for each in found], THINGS[:2, 4], atol=0.01)


def cells(strides=(8, 16, 32), anchors=1, together=False):
    """For each candidate: the x and y of its cell's centre, and its stride."""
    rows = []
    for stride in strides:
        across, down = range(stride // 2, WIDTH, stride), range(stride // 2, HEIGHT, stride)
        level = [(x, y, stride) for y in down for x in across]
        rows += [each for each in level for _ in range(anchors)] if together else level * anchors
    return np.array(rows, float)


def yolo_output(family, classes=2, fractions=False, **grid):
    """A cell that finds nothing has its own box. `grid` is for `cells`."""
    unit = (WIDTH, HEIGHT) * 2 if fractions else [1] * 4
    if family == "end-to-end":
        return np.vstack([THINGS[:2], np.tile(THINGS[3], (20, 1))])[None] / [*unit, 1, 1]
    places = cells(**{"anchors": 3 if family == "yolov5" else 1, **grid})
    objectness = family != "yolov8"
    table = np.hstack([places, places[:, 2:], np.zeros((len(places), objectness + classes))])
    free = np.ones(len(table), bool)
    for left, top, right, bottom, score, kind in THINGS:
        centre = (left + right) / 2, (top + bottom) / 2
        at = np.where(free, abs(places[:, :2] - centre).sum(axis=1), np.inf).argmin()
        row, free[at] = table[at], False
        row[:5] = *centre, right - left, bottom - top, score / 0.9 * objectness
        row[int(kind) % classes - classes] = 0.9 if objectness else score
    if family == "yolox":
        table[:, :2] = (table[:, :2] - places[:, :2]) / places[:, 2:] + 0.5
        table[:, 2:4] = np.log(table[:, 2:4] / places[:, 2:])
    table[:, :4] /= unit
    return (table if objectness else table.T)[None]


def with_keypoints(output, offsets, scores=(0.8,), unit=1):
    """YOLOv8's output as a pose head, with each keypoint at its offset from the box's centre."""
    centres = output[0, :2].T
    points = [
        np.hstack([(centres + each) * unit, np.tile(scores, (len(centres), 1))]) for each in offsets
    ]
    return np.hstack([output[0].T, *points]).T[None]


def centred(rows):
    """Rows that start with corners in pixels, as a DETR has them: centre and size as fractions."""
    starts, ends = rows[..., :2] / (WIDTH, HEIGHT), rows[..., 2:4] / (WIDTH, HEIGHT)
    return np.concatenate([(starts + ends) / 2, ends - starts, rows[..., 4:]], axis=-1)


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
    given = ("batch", 3, "height", "width") if free else shape
    taken = ("batch", "rows", "columns") if free else output.shape
    inputs, outputs = {"x": ("float32", given)}, {"y": ("float32", taken)}
    return onnx_of(path, inputs, {"y": np.float32(output)}, outputs=outputs, **notes)


def onnx_of(path, inputs, constants=(), nodes=(), outputs=None, **notes):
    """`inputs` has a type and a shape by name. By default the outputs are the `constants`."""
    make, constants = onnx.helper, {name: np.asarray(x) for name, x in dict(constants).items()}
    stored = [onnx.numpy_helper.from_array(x, f"{name}_") for name, x in constants.items()]
    nodes = [*(make.make_node("Identity", [f"{name}_"], [name]) for name in constants), *nodes]
    outputs = outputs or {name: (x.dtype, x.shape) for name, x in constants.items()}
    sides = (
        [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in side.items()
        ]
        for side in (inputs, outputs)
    )
    graph = make.make_graph(nodes, "g", *sides, stored)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9)
    make.set_model_props(model, {key: str(text) for key, text in notes.items()})
    onnx.save(model, path)
    return path


def ssd(path, order, **options):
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
    usual = {f"{axis}_scale": 1.0 for axis in "xywh"} | {"max_classes_per_detection": 1}
    usual |= {"nms_score_threshold": 0.01, "nms_iou_threshold": 0.6}
    usual |= {"max_detections": 10, "num_classes": 2}
    operator = graph.operator("TFLite_Detection_PostProcess", inputs, outputs)
    operator.customOptions = list(flexbuffers.Dumps(usual | options))
    return graph.save(path, [x], [outputs[at] for at in order])


def with_notes(path, **notes):
    """As Ultralytics adds them to a TFLite file."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", json.dumps({"stride": 32, **notes}))
    return path


def with_metadata(path, labels, mean=(), std=(), sigmoids="", transform=0):
    """By the slots of tflite-support's metadata_schema.fbs. `sigmoids` calibrates the scores."""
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
    kinds = {"a.md": 1, "b.txt": 2} | ({"c.csv": 4} if sigmoids else {})
    files = [table({0: builder.CreateString(n)}, {2: t}) for n, t in kinds.items()]
    units = [table({1: table({}, {0: transform})}, {0: 2})] if sigmoids else []
    main = table({2: vector(given), 3: vector(table({4: vector(*units), 6: vector(*files)}))})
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
        archive.writestr("c.csv", sigmoids)
    return path
