import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from inferd.sdk import InvalidInput
from inferd.sdk.ops import basic

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}
UNARY = {"abs": np.abs, "exp": np.exp, "relu": lambda x: x.clip(0), "copy": np.copy}


def numbers(size, dtype, seed=0):
    return np.random.default_rng(seed).uniform(-9, 9, size).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16"])
@pytest.mark.parametrize("name", [*BINARY, *(f"{name}s" for name in BINARY), *UNARY])
def test_an_operator_computes_count_elements_in_either_mode(name, dtype):
    x, y = numbers(300, dtype), numbers(300, dtype, 1)
    arguments = (x,) if name in UNARY else (x, y) if name in BINARY else (x, 3)
    if dtype == "int16" and name in ("div", "divs", "exp"):
        with pytest.raises(InvalidInput, match="must hold floats"):
            getattr(basic, name)(np.empty_like(x), *arguments)
        return
    with np.errstate(all="ignore"):
        wanted = (UNARY.get(name) or BINARY[name[:3]])(*arguments)
    wanted[256:] = 77
    for how in ({"count": 256}, {"repeat": x.itemsize}):
        dst = np.full(300, 77, dtype)
        getattr(basic, name)(dst, *arguments, **how)
        assert_array_equal(dst, wanted)


def test_the_standards_examples_of_axpy():
    src = np.arange(1, 513, dtype="float16")
    half, single = np.zeros(512, "float16"), np.zeros(512, "float32")
    basic.axpy(half, src, 2, mask=128, repeat=4, block_stride=1, repeat_stride=8)
    basic.axpy(single, src, 2, mask=64, repeat=8, repeat_stride=(8, 4))
    assert_array_equal(half, 2 * src)
    assert_array_equal(single, 2 * src)


def touched(dtype, size, **how):
    dst = np.zeros(size, dtype)
    basic.adds(dst, np.zeros(size, dtype), 1, **how)
    return np.flatnonzero(dst).tolist()


def test_the_standards_examples_of_masks():
    assert touched("float16", 128, repeat=1, mask=[8, 2]) == [3, 65]
    assert touched("float32", 128, repeat=1, mask=[8, 2]) == [3]
    assert touched("float32", 128, repeat=1, mask=1000) == list(range(64))
    assert touched("float32", 64, repeat=1, mask=0) == touched("int8", 1, repeat=0) == []
    every_other_block = [i for i in range(256) if i // 16 % 2 == 0]
    counted = touched("float16", 258, count=130, block_stride=2, repeat_stride=16)
    assert counted == [*every_other_block, 256, 257]


@st.composite
def tilings(draw, width, operands):
    def strides(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(operands)]

    how = {"block_stride": strides(1, 1, 1, 2, 3, 0), "repeat_stride": strides(8, 8, 0, 1, 4, 24)}
    if draw(st.booleans()):
        count = draw(st.integers(0, 3 * width))
        return {**how, "count": count}, [divmod(i, width) for i in range(count)]
    repeat = draw(st.integers(0, 4))
    mask = draw(st.integers(0, width) | st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=2))
    bits = 2**mask - 1 if isinstance(mask, int) else mask[0] | mask[1] << 64
    lanes = [(r, j) for r in range(repeat) for j in range(width) if bits >> j & 1]
    return {**how, "repeat": repeat, "mask": mask}, lanes


def element(how, operand, itemsize, repeat, lane):
    size = 32 // itemsize
    block = repeat * how["repeat_stride"][operand] + lane // size * how["block_stride"][operand]
    return block * size + lane % size


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["int16", "int32", "int64"]))
def test_a_tiled_call_does_what_a_loop_over_its_lanes_does_or_is_refused(data, dtype):
    memory = numbers(4096 // np.dtype(dtype).itemsize * 3, dtype)
    how, lanes = data.draw(tilings(256 // memory.itemsize, 3))
    third, block = len(memory) // 3, 32 // memory.itemsize
    places = [0, 0, 1, 8 * block, third, 2 * third, len(memory) - 12 * block]
    starts = [data.draw(st.sampled_from(places)) for _ in range(3)]
    wanted, written, legal = memory.copy(), set(), how["block_stride"][0] > 0
    for repeat in sorted({r for r, _ in lanes}):
        dst, src0, src1 = (
            [start + element(how, i, memory.itemsize, r, j) for r, j in lanes if r == repeat]
            for i, start in enumerate(starts)
        )
        accumulates = 0 in (how["repeat_stride"][0], how["repeat_stride"][2])
        legal &= max(dst + src0 + src1) < len(memory)
        legal &= all(src == dst or not set(src) & set(dst) for src in (src0, src1))
        legal &= not written & set(src0) and (accumulates or not written & set(src1))
        if legal:
            wanted[dst] = wanted[src0] - wanted[src1]
            written |= set(dst)
    if legal:
        basic.sub(*(memory[start:] for start in starts), **how)
        assert_array_equal(memory, wanted)
    else:
        before = memory.copy()
        with pytest.raises(InvalidInput):
            basic.sub(*(memory[start:] for start in starts), **how)
        assert_array_equal(memory, before)


@given(tilings(64, 2))
def test_operands_of_two_widths_each_have_their_own_blocks(tiling):
    how, lanes = tiling
    how["block_stride"][0] += 1
    src, dst = numbers(4096, "int8"), np.zeros(2048, "float32")
    wanted = dst.copy()
    for lane in lanes:
        wanted[element(how, 0, 4, *lane)] = src[element(how, 1, 1, *lane)]
    basic.cast(dst, src, **how)
    assert_array_equal(dst, wanted)


@given(tilings(64, 1), st.sampled_from([sum, min, max]))
def test_reductions_take_the_selected_lanes(tiling, function):
    how, lanes = tiling
    src, rows = numbers(2048, "int32"), {}
    for lane in lanes:
        rows.setdefault(lane[0], []).append(src[element(how, 0, 4, *lane)])
    wanted = [function(row) for row in rows.values()]
    each, total = np.full(5, 77), np.full(1, 77)
    getattr(basic, f"whole_reduce_{function.__name__}")(each, src, **how)
    getattr(basic, f"reduce_{function.__name__}")(total, src, **how)
    assert each.tolist() == wanted + [77] * (5 - len(wanted))
    assert total[0] == (function(wanted) if wanted else 77)


def test_a_sum_is_as_wide_as_its_destination_and_halves_are_rounded_once():
    wide, half = np.zeros(1, "int32"), np.zeros(1, "float16")
    basic.reduce_sum(wide, np.full(1000, 100, "int8"), 900)
    basic.reduce_sum(half, np.ones(20_000, "float16"))
    assert (wide[0], half[0]) == (90_000, 20_000)


@pytest.mark.parametrize("number", [np.uint8, np.uint64])
def test_a_count_may_be_an_unsigned_number_of_numpy(number):
    sums = np.zeros(3, "float32")
    basic.whole_reduce_sum(sums, np.ones(512, "float32"), number(100))
    assert sums.tolist() == [64, 36, 0]


def test_a_repeat_stride_of_0_accumulates():
    rows, total = numbers((10, 64), "int32"), np.zeros(64, "int32")
    basic.add(total, rows, total, repeat=10, repeat_stride=(0, 8, 0))
    assert_array_equal(total, rows.sum(axis=0))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64", "uint64"])
@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
def test_a_cast_to_integers_rounds_and_saturates(source, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    dst = np.empty(6, dtype)
    basic.cast(dst, np.array([0.5, 1.5, 2.75, np.nan, np.inf, -np.inf], source))
    assert dst.tolist() == [0, 2, 3, 0, high, low]


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_one_nan_among_many_numbers_becomes_0(dtype):
    src, dst = np.ones(100_000, "float32"), np.empty(100_000, dtype)
    src[70_001] = np.nan
    basic.cast(dst, src)
    assert_array_equal(dst, src == 1)


def test_other_casts():
    dst = np.empty(2, "int8")
    for mode, wanted in {"floor": [1, -2], "ceil": [2, -1], "trunc": [1, -1]}.items():
        basic.cast(dst, np.array([1.5, -1.5]), round_mode=mode)
        assert dst.tolist() == wanted
    basic.cast(dst, np.array([300, -300]))
    assert dst.tolist() == [127, -128]
    basic.cast(dst, np.array([200, 3], "uint8"))
    assert dst.tolist() == [127, 3]


X = np.zeros(128, "float32")
FROZEN = np.frombuffer(bytes(512), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: basic.abs(X, X, 129), "count is 129, and dst has 128"),
        (lambda: basic.abs(X, X, -1), "count goes from 0 up"),
        (lambda: basic.abs(X, X, 1.5), "whole number"),
        (lambda: basic.abs(X, FROZEN[:5]), "different sizes"),
        (lambda: basic.abs(X[1:], X[:-1]), "overlap"),
        (lambda: basic.cast(X.view("int8"), X, 128), "overlap"),
        (lambda: basic.abs(X[::2], X[::2]), "contiguous"),
        (lambda: basic.abs(FROZEN, X), "read-only"),
        (lambda: basic.abs(X, [1.0]), "must be an array"),
        (lambda: basic.abs(X, X.astype("int32")), "see cast"),
        (lambda: basic.abs(X, X, repeat=3), "reaches element 191 of dst, of 128"),
        (lambda: basic.abs(X, X, repeat=256), "0 to 255"),
        (lambda: basic.abs(X, X, mask=3), "either repeat"),
        (lambda: basic.abs(X, X, 5, repeat=1), "either repeat"),
        (lambda: basic.abs(X, X, repeat=1, block_stride=(1, 1, 1)), "one for each"),
        (lambda: basic.abs(X, X, repeat=2, repeat_stride=-8), "repeat_stride goes from 0"),
        (lambda: basic.adds(X.view("int8"), X.view("int8"), 128), "does not fit in int8"),
        (lambda: basic.adds(X.view("int8"), X.view("int8"), 0.5), "does not fit in int8"),
        (lambda: basic.muls(X, X, 1e39), "does not fit in float32"),
        (lambda: basic.cast(X, X, round_mode="up"), "one of rint"),
        (lambda: basic.reduce_sum(X.view("int32"), X), "cannot hold"),
        (lambda: basic.whole_reduce_max(X[:1], X), "1 elements, for 2 results"),
    ],
)
def test_a_bad_call_names_its_fault(call, message):
    with pytest.raises(InvalidInput, match=message):
        call()
