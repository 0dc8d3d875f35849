"""What LiteRT tells a program about a model's inputs, outputs and signatures."""

from typing import Any

from inferd.plugins.formats.flat import Table
from inferd.plugins.tflite import reader
from inferd.plugins.tflite.names import TYPES

_UNPACKED = {"int4": "int8", "uint4": "uint8"}


def describe(model: Table) -> dict[str, Any]:
    signatures = {
        key: {
            "subgraph": each.number(reader.SIGNATURE_SUBGRAPH, "I"),
            "inputs": _indices(each.tables(reader.SIGNATURE_INPUTS)),
            "outputs": _indices(each.tables(reader.SIGNATURE_OUTPUTS)),
        }
        for key, each in reader.signatures(model).items()
    }
    return {
        "format": "tflite",
        "signatures": signatures,
        "default": default_signature(model),
        "subgraphs": [*map(_ends, model.tables(reader.SUBGRAPHS))],
    }


def default_signature(model: Table) -> str:
    """The signature of an engine that names none. If the model lacks it, the main subgraph runs."""
    known = reader.signatures(model)
    return next(iter(known)) if len(known) == 1 else "serving_default"


def _indices(entries: list[Table]) -> dict[str, int]:
    return dict(sorted((each.text(0), each.number(1, "I")) for each in entries))


def _ends(subgraph: Table) -> dict[str, Any]:
    tensors = subgraph.tables(reader.TENSORS)
    return {
        side: [_tensor(index, tensors[index]) for index in subgraph.integers(slot)]
        for side, slot in (("inputs", reader.INPUTS), ("outputs", reader.OUTPUTS))
    }


def _tensor(index: int, table: Table) -> dict[str, Any]:
    dtype = TYPES.get(table.number(reader.TYPE, "b"), "")
    scales, zero_points, axis = reader.quantisation(table)
    return {
        "index": index,
        "name": table.text(reader.NAME),
        "dtype": _UNPACKED.get(dtype, dtype),
        "shape": table.integers(reader.SHAPE),
        "shape_signature": table.integers(reader.SHAPE_SIGNATURE),
        "scales": list(scales),
        "zero_points": list(zero_points) if scales else [],
        "axis": axis if scales else 0,
    }
