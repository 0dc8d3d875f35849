"""The C codec, messages and operators against Python's: under the sanitizers, and on aarch64."""

import io
import random
import re
import struct
import typing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from inferd.ipc import messages
from inferd.sdk import InferdError, decode, encode, ops
from tests.support import ROOT, c

HERE = Path(__file__).parent
PROTOCOL = (ROOT / "docs/protocol.md").read_text("utf-8")
VECTORS = {
    name: (eval(value, {"np": np}), bytes.fromhex(raw))
    for name, value, raw in re.findall(
        r"^(\w+): (\[.*(?:\n  \S.*)*)\n((?:    .*\n)+)", PROTOCOL, re.MULTILINE
    )
}
DTYPES = [*"?bBhHiIqQefdFD", "S5", "U3"]


@pytest.fixture(scope="module", params=["sanitized", "aarch64"])
def library(request, tmp_path_factory):
    return c.Library(tmp_path_factory, request.param)


def recode(library, records):
    """What C makes of each: bytes, or the text of its refusal."""
    given = b"".join(struct.pack("i", len(each)) + each for each in records)
    stream = io.BytesIO(c.run(*library.program(HERE / "pure.c"), "recode", input=given))
    outcomes = []
    for _ in records:
        (size,) = struct.unpack("i", stream.read(4))
        outcomes.append(stream.read(size) if size > 0 else stream.read(-size).decode())
    return outcomes


def make_value(rng, depth=0):
    size = rng.choice([0, 1, 31, 32, 255, 256, 4096, 4097] if depth == 0 else [0, 3])
    match rng.randrange(8 if depth < 3 else 6):
        case 0:
            return rng.choice([None, True, False, -0.0, float("inf"), rng.random()])
        case 1:
            return rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(64))
        case 2:
            return rng.choice("a\0é€𝄞") * size
        case 3:
            return rng.randbytes(size)
        case 4 | 5:
            shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
            numbers = np.arange(rng.randrange(9), 99)[: int(np.prod(shape))]
            return numbers.astype(rng.choice(DTYPES)).reshape(shape)
        case 6:
            return [make_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {key: make_value(rng, depth + 1) for key in rng.sample(["k", 7, b"", None, 0.5], 2)}


def make_records(count):
    rng = random.Random(count)
    return [encode(*(make_value(rng) for _ in range(rng.randrange(4)))) for _ in range(count)]


@pytest.mark.parametrize("name", VECTORS)
def test_python_agrees_with_the_vector(name):
    value, raw = VECTORS[name]
    if raw.startswith(b"IFD1"):
        assert encode(*value) == raw == encode(*decode(raw))
        return
    every = messages.ToWorker | messages.FromWorker | messages.Share
    every |= messages.ToServer | messages.FromServer
    message = messages.unpack(msgspec.msgpack.Decoder(every), raw)
    sent = msgspec.msgpack.decode(messages.pack(message))[: len(value)]  # defaults may be left out
    assert (msgspec.msgpack.decode(raw), messages.pack(sent)) == (value, raw)


def test_c_agrees_with_every_vector(library):
    pairs = [word for name, (_, raw) in VECTORS.items() for word in (name, raw.hex())]
    assert int(c.run(*library.program(HERE / "vectors.c"), "vectors", *pairs)) == len(VECTORS)


def test_the_protocol_page_has_every_message_and_field():
    rows = re.findall(r"^\| (\d+) \| \[?`(\w+)`.*\|([^|\n]*)\|$", PROTOCOL, re.MULTILINE)
    told = {name: (int(tag), tuple(re.findall(r"`(\w+)`", fields))) for tag, name, fields in rows}
    unions = (messages.ToWorker, messages.FromWorker, messages.ToServer, messages.FromServer)
    kinds = [messages.Share, *(each for union in unions for each in typing.get_args(union))]
    for kind in kinds:
        assert told[kind.__name__] == (kind.__struct_config__.tag, kind.__struct_fields__)


def test_values_come_back_byte_for_byte(library):
    records = make_records(1000)
    assert recode(library, records) == records


def test_foreign_forms_become_native(library):
    native = [np.arange(1, 4).astype(dtype) for dtype in DTYPES]
    swapped = [each.astype(each.dtype.newbyteorder(">")) for each in native]
    outcomes = recode(library, [encode(*swapped), encode(np.float32(1.5))])
    assert outcomes == [encode(*native), encode(np.array(1.5, "float32"))]


def test_damaged_values_are_refused_or_read_as_python_reads_them(library):
    rng, records = random.Random(0), []
    for record in map(bytearray, make_records(3000)):
        header_end = 8 + struct.unpack_from("I", record, 4)[0]
        record[rng.randrange(4, min(header_end, 60))] = rng.randrange(256)
        records.append(bytes(record[: rng.choice([None] * 9 + [rng.randrange(len(record))])]))
    both = 0
    for record, outcome in zip(records, recode(library, records), strict=True):
        try:
            values = decode(record)
        except InferdError:
            continue
        if isinstance(outcome, str):
            assert "int64_t" in outcome
        elif b">" not in record and b"\x02\x92" not in record:  # foreign forms, as above
            both += 1
            assert encode(*decode(outcome)) == encode(*values)
    assert 300 < both < 2000


def test_limits_are_named(library):
    def nested(depth):
        return [nested(depth - 1)] if depth else 0

    given = [nested(30), nested(31), nested(64), [0] * 2**20, 2**63]
    outcomes = recode(library, [encode(each) for each in given])
    assert outcomes[0] == encode(given[0])
    for outcome, words in zip(outcomes[1:], ["30 deep"] * 2 + ["1048576", "int64_t"], strict=True):
        assert words in outcome


def test_bad_values_are_not_encoded(library):
    assert c.run(*library.program(HERE / "pure.c"), "bad_values") == b""


@pytest.mark.parametrize(
    ("count", "scale", "zero_point"), [(1, 1, 0), (1031, 0.5, -128), (4099, 0.37, 5), (77, 3, 127)]
)
def test_operators_give_the_bits_of_the_python_tier(library, count, scale, zero_point):
    rng, scale = np.random.default_rng(count), float(np.float32(scale))
    special = [np.nan, np.inf, -np.inf, 3e38, -0.0, 1e-42, *(np.arange(-300, 300) + 0.5) * scale]
    a = np.float32([*special[: count // 2], *rng.normal(0, 99 * scale, count)][:count])
    b, q = np.float32(rng.normal(0, 9, count)), rng.integers(-128, 128, count, "int8")
    floats, quantised = np.tile(a, (4, 1)), np.empty_like(q)
    with np.errstate(all="ignore"):
        ops.add(floats[0], a, b)
        ops.mul(floats[1], a, b)
        ops.axpy(floats[2], b, scale)
        ops.dequantize(floats[3], q, scale, zero_point)
        ops.quantize(quantised, a, scale, zero_point)
    command = [*library.program(HERE / "pure.c"), "operators", count, scale.hex(), zero_point]
    output = c.run(*command, input=a.tobytes() + b.tobytes() + q.tobytes())
    assert output == floats.tobytes() + quantised.tobytes()
