"""Builds ExecuTorch programs, as its exporter lays them out."""

import struct
import sys

import numpy as np

from inferd.plugins.ethosu.device.editor import Draft
from inferd.plugins.executorch import runtime
from inferd.plugins.executorch.values import TYPES

CODES = {name: code for code, name in TYPES.items()}


def hide_runtime(monkeypatch):
    """As if the extra were not installed."""
    monkeypatch.setitem(sys.modules, "torch", None)
    runtime._bindings.cache_clear()


class Builder:
    """One method. Values are given by their indices, and the delegates' data lies in segments."""

    def __init__(self):
        self.draft = Draft(2**14)
        self.values, self.instructions, self.operators, self.delegates = [], [], [], []
        self.blobs, self.tensors, self.top = [], {}, 0

    def tensor(self, dtype, shape, order=None, over=None):
        """With `over`, it has the address of that tensor."""
        address = self.top if over is None else self.tensors[over][2]
        self.top += np.empty(shape, dtype).nbytes // 16 * 16 + 16
        d, order = self.draft, bytes(order or range(len(shape)))
        targets = {2: d.integers(shape), 3: d.data(order), 6: d.table({0: 1, 1: address}, {})}
        index = self._value(5, d.table({0: CODES[dtype]}, targets))
        self.tensors[index] = dtype, shape, address
        return index

    def external(self, key, dtype, shape, order):
        """A constant whose bytes are in a .ptd file."""
        d = self.draft
        extra = d.table({2: 1}, {1: d.data(key.encode())})
        targets = {2: d.integers(shape), 3: d.data(bytes(order)), 9: extra}
        return self._value(5, d.table({0: CODES[dtype]}, targets))

    def number(self, value):
        if isinstance(value, float):
            bits = int.from_bytes(struct.pack("<d", value), "little")
            return self._value(4, self.draft.table({0: bits}, {}))
        return self._value(2, self.draft.table({0: value % 2**64}, {}))

    def kernel(self, operator, arguments, out):
        d, (name, overload) = self.draft, operator.split(".")
        self.operators.append(d.table({}, {0: d.data(name.encode()), 1: d.data(overload.encode())}))
        self._call(1, len(self.operators) - 1, [*arguments, out, out])
        return out

    def convert(self, x, dtype, scale, zero_point, family="quantized_decomposed"):
        """Quantise to int8, or dequantise to float32."""
        arguments = [x, *map(self.number, (scale, zero_point, -128, 127, CODES["int8"]))]
        name = "quantize"
        if dtype == "float32":
            name, arguments = "dequantize", [*arguments, self._value(1, self.draft.table({}, {}))]
        out = self.tensor(dtype, self.tensors[x][1])
        return self.kernel(f"{family}::{name}_per_tensor.out", arguments, out)

    def delegate(self, name, blob, inputs, out):
        d = self.draft
        reference = d.table({0: 1, 1: len(self.blobs)}, {})
        self.delegates.append(d.table({}, {0: d.data(name.encode()), 1: reference}))
        self.blobs.append(blob)
        self._call(2, len(self.delegates) - 1, [*inputs, out])
        return out

    def save(self, path, inputs, outputs, name="forward"):
        d = self.draft
        arenas = _longs(d, [0, self.top])
        ends = d.integers(inputs), d.integers(outputs)
        chain = d.table({}, {0: ends[0], 1: ends[1], 2: d.offsets(self.instructions)})
        lists = self.values, [chain], self.operators, self.delegates
        method = dict(zip((2, 5, 6, 7), map(d.offsets, lists), strict=True))
        method |= {0: d.data(name.encode()), 3: ends[0], 4: ends[1], 8: arenas}
        methods = d.offsets([d.table({}, method)])
        constants = d.table({0: len(self.blobs)}, {1: _longs(d, [0])})
        root = {1: methods, 4: _segments(d, [*self.blobs, b""]), 5: constants}
        data = d.finish(d.table({}, root), b"ET12")
        data[8:32] = struct.pack("<4sIQQ", b"eh00", 24, len(data), len(data))
        path.write_bytes(data + b"".join(self.blobs))
        return path

    def _value(self, kind, body):
        self.values.append(self.draft.table({0: kind}, {1: body}))
        return len(self.values) - 1

    def _call(self, kind, index, arguments):
        d = self.draft
        call = d.table({0: index}, {1: d.integers(arguments)})
        self.instructions.append(d.table({0: kind}, {1: call}))


def _segments(draft, contents):
    starts = np.cumsum([0, *map(len, contents)]).tolist()
    pairs = zip(starts, contents, strict=False)
    return draft.offsets([draft.table({0: start, 1: len(each)}, {}) for start, each in pairs])


def save_data(path, named):
    """A .ptd file."""
    d = Draft(2**10)
    keys = [d.table({1: at}, {0: d.data(key.encode())}) for at, key in enumerate(named)]
    root = {1: _segments(d, named.values()), 2: d.offsets(keys)}
    data = d.finish(d.table({}, root), b"FT01")
    data[8:48] = struct.pack("<4sI4Q", b"FH01", 40, 48, len(data) - 48, len(data), 0)
    path.write_bytes(data + b"".join(named.values()))
    return path


def ethos_u_blob(payload, constants, arena_size, inputs, outputs):
    """An end is its count of bytes, its offset and its region. Text stands for a .ptd's data."""

    def places(ends):
        rows = (struct.pack("<9i", 1, 1, 1, 1, 1, size, 1, *place) for size, *place in ends)
        return struct.pack("<i", len(ends)) + b"".join(rows)

    blocks = {"vela_bin_stream": b"", "cmd_data": payload, "weight_data": constants}
    blocks |= {"scratch_size": struct.pack("<I", arena_size), "inputs": places(inputs)}
    blocks |= {"outputs": places(outputs), "vela_end_stream": b""}
    blob = b""
    for name, given in blocks.items():
        data = given.encode() if isinstance(given, str) else bytes(given)
        blob += struct.pack("<16sI?11x", name.encode(), len(data), isinstance(given, str))
        blob += data + bytes(-len(data) % 16)
    return blob


def _longs(draft, numbers):
    vector = struct.pack(f"<I{len(numbers)}q", len(numbers), *numbers)
    return draft._put(vector + bytes(draft._start % 8))
