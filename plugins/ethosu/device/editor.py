"""Changing the operators of a TFLite model's main subgraph.

As with a cut, the result is the old file with a new root in front, which points into the old file
for all that has not changed. The slot numbers are those of schema.fbs.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from inferd.plugins.formats.flat import Prefix, Table
from inferd.plugins.tflite import reader as r
from inferd.plugins.tflite.cutter import behind
from inferd.plugins.tflite.names import OPERATORS, TYPES

CODES = {name: code for code, name in OPERATORS.items()}
_TYPES = {name: code for code, name in TYPES.items()}

# The slots of a table that hold numbers, with their types, and those that point to something.
_MODEL = {0: "I"}, (1, 2, 3, 4, 5, 6, 7)
_SUBGRAPH: tuple[dict[int, str], tuple[int, ...]] = {}, (0, 1, 2, 3, 4)
_TENSOR = {1: "B", 2: "I", 5: "B", 8: "B"}, (0, 3, 4, 6, 7, 9)
_OPERATOR = {0: "I", 3: "B", 6: "B", 11: "B"}, (1, 2, 4, 5, 7, 8, 12)


class Draft(Prefix):
    """Makes the tables of a model. Each method returns the position of what it has made."""

    def __init__(self, room: int) -> None:
        super().__init__(room + -room % 256)

    def data(self, data: bytes | memoryview) -> int:
        """Also a string, since a zero follows. The bytes are aligned to 16."""
        padding = 1 + (self._start - len(data) - 1) % 16
        return self._put(b"".join([struct.pack("<I", len(data)), data, bytes(padding)]))

    def code(self, name: str, version: int = 1) -> int:
        """A name that is not built in is custom."""
        number = CODES.get(name, CODES["CUSTOM"])
        custom = {} if name in CODES else {1: self.data(name.encode())}
        return self.table({0: min(number, 127), 2: version, 3: number}, custom)

    def operator(
        self, code: int, inputs: Sequence[int], outputs: Sequence[int], options: bytes = b""
    ) -> int:
        ends = {1: self.integers(inputs), 2: self.integers(outputs)}
        return self.table({0: code}, ends | ({5: self.data(options)} if options else {}))

    def copy(
        self,
        table: Table,
        layout: tuple[Mapping[int, str], Sequence[int]],
        changes: Mapping[int, int],
    ) -> int:
        numbers, targets = layout
        return self.table(
            {slot: changes.get(slot, table.number(slot, code)) for slot, code in numbers.items()},
            {slot: changes.get(slot, table.target(slot)) for slot in targets},
        )


class Editor:
    """Operators keep their old indices until `finish`.

    `additions` bounds the number of calls, and `room` the bytes of new constants.
    """

    def __init__(self, data: bytes | memoryview, additions: int, room: int = 0) -> None:
        self._data, self._model = data, Table.root(memoryview(data))
        self.subgraphs = self._model.tables(r.SUBGRAPHS)
        self.tensors = self.subgraphs[0].tables(r.TENSORS)
        self.operators = self.subgraphs[0].tables(r.NODES)
        self._names = [name for name, _ in r.operator_names(self._model)]
        self.buffers = self._model.tables(r.BUFFERS)
        self._tensors = [each.position for each in self.tensors]
        self._operators = [*([each.position] for each in self.operators), [0]]
        self._codes = self._model.tables(r.OPERATOR_CODES)
        self._new_codes: dict[tuple[str, int], int] = {}
        self._metadata = self._model.tables(r.METADATA)
        self._new_buffers: list[int] = []
        lists = self.subgraphs, self.tensors, self.operators, self._codes, self._metadata
        apart = sum(each.number(r.OFFSET, "Q") > 1 for each in self.buffers)
        entries = sum(map(len, lists)) + len(self.buffers)
        self._draft = Draft(1024 + 4 * entries + 48 * apart + 384 * additions + room)

    @property
    def changed(self) -> bool:
        return bool(self._new_codes)

    def name_of(self, operator: Table) -> str:
        """`operator` may be of any subgraph."""
        return self._names[operator.number(0, "I")]

    def add_tensor(self, like: Table, shape: Sequence[int] | None = None) -> int:
        """Returns its index. `like` may be of any subgraph."""
        changes = {}
        if shape is not None:
            changes = {r.SHAPE: self._draft.integers(shape), r.SHAPE_SIGNATURE: 0, r.BUFFER: 0}
        self._tensors.append(self._draft.copy(like, _TENSOR, changes))
        return len(self._tensors) - 1

    def name_tensor(self, at: int, name: str) -> None:
        changes = {r.NAME: self._draft.data(name.encode())}
        self._tensors[at] = self._draft.copy(self.tensors[at], _TENSOR, changes)

    def add_constant(self, value: NDArray[Any]) -> int:
        """Returns its index."""
        draft, buffer = self._draft, len(self.buffers) + len(self._new_buffers)
        self._new_buffers.append(draft.table({}, {r.DATA: draft.data(value.tobytes())}))
        numbers = {r.TYPE: _TYPES[value.dtype.name], r.BUFFER: buffer}
        self._tensors.append(draft.table(numbers, {r.SHAPE: draft.integers(value.shape)}))
        return len(self._tensors) - 1

    def insert(
        self, at: int, name: str, inputs: Sequence[int], outputs: Sequence[int], options: str = ""
    ) -> None:
        """Before the operator with this index, if any, and after those inserted there earlier."""
        made = self._draft.operator(self._code(name), inputs, outputs, options.encode())
        self._operators[at].insert(-1, made)

    def remove(self, at: int) -> None:
        self._operators[at][-1] = 0

    def rewire(self, at: int, inputs: Sequence[int]) -> None:
        changes = {1: self._draft.integers(inputs)}
        self._operators[at][-1] = self._draft.copy(self.operators[at], _OPERATOR, changes)

    def rename(self, at: int, name: str) -> None:
        """The operator keeps its options and its version."""
        old = self.operators[at]
        version = self._codes[old.number(0, "I")].number(2, "i") or 1
        self._operators[at][-1] = self._draft.copy(old, _OPERATOR, {0: self._code(name, version)})

    def drop_plan(self) -> None:
        self._metadata = [each for each in self._metadata if each.text(0) != r.PLAN]

    def finish(self) -> bytes:
        draft, (main, *others) = self._draft, self.subgraphs
        buffers = behind(draft, self.buffers)
        codes = [each.position for each in self._codes]
        codes += [draft.code(*each) for each in self._new_codes]
        operators = [each for group in self._operators for each in group if each]
        lists = {r.TENSORS: draft.offsets(self._tensors), r.NODES: draft.offsets(operators)}
        subgraphs = [draft.copy(main, _SUBGRAPH, lists), *(each.position for each in others)]
        root = {
            r.OPERATOR_CODES: draft.offsets(codes),
            r.SUBGRAPHS: draft.offsets(subgraphs),
            r.BUFFERS: draft.offsets([*buffers, *self._new_buffers]),
            r.METADATA: draft.offsets([each.position for each in self._metadata]),
        }
        prefix = draft.finish(draft.copy(self._model, _MODEL, root), r.IDENTIFIER)
        return b"".join([prefix, self._data])

    def _code(self, name: str, version: int = 1) -> int:
        return self._new_codes.setdefault((name, version), len(self._codes) + len(self._new_codes))
