"""A compiled model as a C library, for firmware that calls the Ethos-U driver itself."""

import re
from collections.abc import Sequence
from string import Template
from typing import ClassVar

from inferd.plugins.ethosu.compiler.vela import read_model
from inferd.plugins.ethosu.device.compiled import OPERATOR, Placed, Program
from inferd.sdk import InvalidInput
from inferd.sdk.kinds import Deployment, Files, Finder, Jit, register_deployment

_IDENTIFIER = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_LINE = 32  # bytes

_HEADER = Template("""\
/* The model $name, compiled for the $accelerator. Written by `inferd deploy`.
 *
 * Write the inputs into the arena, give the driver the payload and three regions, and read the
 * outputs from the arena. A run may overwrite the inputs.
 *
 *   payload    ${name}_payload
 *   region 0   ${name}_constants
 *   region 1   the arena: ${NAME}_ARENA_SIZE bytes of yours
 *   region 2   $fast
 */
#ifndef INFERD_MODEL_${NAME}_H
#define INFERD_MODEL_${NAME}_H

#include <stdint.h>

#ifndef INFERD_NPU_LAYOUT
#define INFERD_NPU_LAYOUT 1 /* the version of this type */
typedef struct inferd_npu_tensor {
    const char *name;
    const char *dtype; /* "int8", "uint8", "int16", ... */
    uint32_t offset;   /* in the arena, in bytes */
    uint32_t size;     /* in bytes */
    uint32_t rank;
    const uint32_t *shape;
    float scale; /* real = scale * (value - zero_point); 0 if it is not quantised */
    int32_t zero_point;
} inferd_npu_tensor;
#endif

#define ${NAME}_ACCELERATOR "$accelerator"
#define ${NAME}_ALIGNMENT 16 /* of every region */
#define ${NAME}_PAYLOAD_SIZE $payload_size
#define ${NAME}_CONSTANTS_SIZE $constants_size
#define ${NAME}_ARENA_SIZE $arena_size
#define ${NAME}_FAST_SIZE $fast_size
#define ${NAME}_INPUT_COUNT $input_count
#define ${NAME}_OUTPUT_COUNT $output_count

#ifdef __cplusplus
extern "C" {
#endif

extern const uint8_t ${name}_payload[];
extern const uint8_t ${name}_constants[];
extern const inferd_npu_tensor ${name}_inputs[${NAME}_INPUT_COUNT];
extern const inferd_npu_tensor ${name}_outputs[${NAME}_OUTPUT_COUNT];

#ifdef __cplusplus
}
#endif

#endif
""")


class _Library(Deployment):
    suffix: ClassVar[str]

    def package(self, model: bytes, name: str, find: Finder) -> Files:
        if not _IDENTIFIER.fullmatch(name):
            raise InvalidInput(f"the name {name!r} must be a letter and up to 63 of A-Z a-z 0-9 _")
        program, inputs, outputs = _whole(model)
        header = _HEADER.substitute(
            name=name,
            NAME=name.upper(),
            accelerator=program.payload.accelerator.name,
            fast=f"{name.upper()}_FAST_SIZE bytes of SRAM" if program.fast_size else "the arena",
            payload_size=len(program.payload_bytes),
            constants_size=len(program.constants),
            arena_size=program.arena_size,
            fast_size=program.fast_size,
            input_count=len(inputs),
            output_count=len(outputs),
        )
        parts = (
            f'#include "{name}.h"',
            _array(f"{name}_payload", program.payload_bytes),
            _array(f"{name}_constants", program.constants),
            _tensors(f"{name}_inputs", inputs),
            _tensors(f"{name}_outputs", outputs),
        )
        sources = {f"{name}.h": header.encode(), f"{name}.c": "\n".join([*parts, ""]).encode()}
        library = find(Jit, "cc").compile(sources, {"output": f"lib{name}{self.suffix}"})
        return {f"{name}.h": header.encode(), **library}


@register_deployment(name="static_lib", api="1.0")
class StaticLibrary(_Library):
    """NAME.h and libNAME.a."""

    suffix = ".a"


@register_deployment(name="shared_lib", api="1.0")
class SharedLibrary(_Library):
    """NAME.h and libNAME.so."""

    suffix = ".so"


def _whole(model: bytes) -> tuple[Program, list[Placed], list[Placed]]:
    """The model's only program, and its tensors in the model's order, which Vela's may not be."""
    graph = read_model(model)
    if others := [f"{n.operator} {n.name!r}" for n in graph.nodes if n.operator != OPERATOR]:
        raise InvalidInput(f"a library has no CPU kernels for {', '.join(others[:8])}")
    if len(graph.nodes) != 1:
        raise InvalidInput(f"a library holds one ethos-u operator, and this has {len(graph.nodes)}")
    (node,) = graph.nodes
    program = Program.of(node)
    places = {each.tensor: each for each in (*program.inputs, *program.outputs)}
    for tensor in node.inputs[4:]:
        if tensor is not None and tensor not in graph.inputs:
            raise InvalidInput(f"a library cannot hold state, such as {tensor.spec.name!r}")
    for tensor in (*graph.inputs, *graph.outputs):
        if tensor not in places:
            raise InvalidInput(f"the NPU neither reads nor writes {tensor.spec.name!r}")
    return program, [places[t] for t in graph.inputs], [places[t] for t in graph.outputs]


def _array(name: str, data: memoryview) -> str:
    """As a string, which compilers read many times faster than a list of numbers."""
    lines = (
        data[at : at + _LINE].hex(" ").replace(" ", r"\x") for at in range(0, len(data), _LINE)
    )
    text = "".join(f'\n    "\\x{line}"' for line in lines)
    return f'_Alignas(16) const uint8_t {name}[] = ""{text};'


def _tensors(name: str, tensors: Sequence[Placed]) -> str:
    rows = []
    for each in tensors:
        spec, sizes = each.spec, ", ".join(map(str, each.shape)) or "1"
        fields = (
            *(_string(spec.name), _string(spec.dtype), each.offset, each.size),
            *(len(each.shape), f"(const uint32_t[]){{{sizes}}}"),
            *(f"{(spec.scale or 0.0).hex()}f", spec.zero_point),
        )
        rows.append(f"    {{{', '.join(map(str, fields))}}},\n")
    return f"const inferd_npu_tensor {name}[] = {{\n{''.join(rows)}}};"


def _string(text: str) -> str:
    """Every byte is escaped, so that a tensor's name stays text."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'
