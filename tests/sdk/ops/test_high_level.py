import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inferd.sdk import InvalidInput, ops


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def channels(x):
    return np.arange(x.shape[-1]) % 7 + 1.0


def quantized(x):
    return (np.rint(x * 32) + 5).clip(-128, 127)


# The operator, the types of src and dst, its other arguments, and what it computes.
CASES = [
    ("axpy", "float16", "float16", lambda x: {"scalar": 3}, lambda x: 3 * x + 1),
    ("axpy", "float16", "float32", lambda x: {"scalar": 3}, lambda x: 3 * x + 1),
    ("axpy", "float32", "float32", lambda x: {"scalar": 3}, lambda x: 3 * x + 1),
    ("exp", "float16", "float16", lambda x: {}, np.exp),
    ("exp", "float32", "float32", lambda x: {"taylor_expand_level": 10}, np.exp),
    ("softmax", "float16", "float16", lambda x: {}, softmax),
    ("softmax", "float32", "float32", lambda x: {}, softmax),
    ("softmax", "float64", "float64", lambda x: {}, softmax),
    ("normalize", "int8", "float16", lambda x: {"mean": 2, "std": 4}, lambda x: (x - 2) / 4),
    (
        "normalize",
        "float32",
        "float32",
        lambda x: {"mean": channels(x), "std": 2},
        lambda x: (x - channels(x)) / 2,
    ),
    ("quantize", "float32", "int8", lambda x: {"scale": 1 / 32, "zero_point": 5}, quantized),
    ("quantize", "float16", "int8", lambda x: {"scale": 1 / 32, "zero_point": 5}, quantized),
    ("dequantize", "int8", "float32", lambda x: {"scale": 2, "zero_point": 1}, lambda x: 2 * x - 2),
    ("dequantize", "int32", "float32", lambda x: {"scale": 0.5}, lambda x: x / 2),
    ("topk", "float32", "float32", lambda x: {}, lambda x: -np.sort(-x)[..., :3]),
    ("topk", "int8", "int8", lambda x: {}, lambda x: -np.sort(-x)[..., :3]),
]


class Case:
    def __init__(self, name, src_type, dst_type, arguments, reference):
        self.name, self.src_type, self.dst_type = name, src_type, dst_type
        self.arguments, self.reference = arguments, reference

    def source(self, shape):
        return np.random.default_rng(0).uniform(-6, 6, shape).astype(self.src_type)

    def sizes(self, src, reuse=False):
        return getattr(ops, f"get_{self.name}_max_min_tmp_size")(src.shape, src.itemsize, reuse)

    def bind(self, src, size, reuse=False):
        """The destination, and a call that has nothing left to allocate."""
        dst = [np.ones(src.shape, self.dst_type)]
        if self.name == "topk":
            dst = [np.ones((*src.shape[:-1], 3), dtype) for dtype in (self.dst_type, "int32")]
        tmp = None if size is None else np.full(size, 0xFF, "uint8")
        how = {**self.arguments(src), "tmp_buffer": tmp, "is_reuse_source": reuse}
        return dst[0], lambda: getattr(ops, self.name)(*dst, src, **how)

    def run(self, src, size, reuse=False):
        dst, call = self.bind(src, size, reuse)
        call()
        return dst


@pytest.fixture(params=CASES, ids=lambda case: "-".join(case[:3]))
def case(request):
    return Case(*request.param)


@pytest.mark.parametrize("shape", [(5,), (2, 41, 3), (7, 130), (2, 8201)])
def test_any_scratch_in_range_gives_the_same_bits(case, shape):
    src = case.source(shape)
    wanted = case.run(src, None)
    tolerance = 1e-3 if case.dst_type == "float16" else 2e-6
    assert_allclose(wanted, case.reference(src.astype(float)), tolerance, tolerance)
    for reuse in (False, True):
        most, least = case.sizes(src, reuse)
        for size in {least, min(least + 37, most), (least + most) // 2, most, most + 100}:
            given = src.copy()
            assert_array_equal(case.run(given, size, reuse), wanted)
            assert reuse or np.array_equal(given, src)
        if least:
            with pytest.raises(InvalidInput, match=f"has {least - 1} bytes.*needs {least}"):
                case.run(src, least - 1, reuse)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("shape", [(2**16, 8), (2**9, 2**10), (2**19,)])
def test_given_its_scratch_an_operator_allocates_a_fixed_amount(case, shape, reuse):
    if len(shape) == 1 and np.ndim(case.arguments(np.zeros(2)).get("mean")):
        shape = (2**17, 4)  # the table of means would itself be as long as the input
    src = case.source(shape)
    _, call = case.bind(src, case.sizes(src, reuse).max_value, reuse)
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300_000 < src.size  # less than one byte for each element


def test_the_factors_give_the_size_of_one_pass(case):
    src = case.source(4096)
    nodes, extra = getattr(ops, f"get_{case.name}_tmp_buffer_factor_size")(src.itemsize)
    needs_none = (case.name, case.src_type) == ("axpy", "float32")
    assert case.sizes(src).max_value == (0 if needs_none else src.nbytes * nodes + extra)


@pytest.mark.parametrize("name", ["exp", "softmax", "normalize", "quantize", "dequantize"])
def test_reusing_the_source_saves_scratch(name):
    sizes = getattr(ops, f"get_{name}_max_min_tmp_size")
    assert sizes([8, 100], 4, True).min_value < sizes([8, 100], 4, False).min_value


def test_the_standards_sizes_of_axpy():
    assert ops.get_axpy_max_min_tmp_size([128], 4) == (0, 0)
    assert ops.get_axpy_max_min_tmp_size([256], 2) == (2048, 1024)
    assert ops.get_axpy_max_min_tmp_size([32], 2) == (1024, 1024)
    assert ops.get_axpy_max_min_tmp_size([512], 2, True) == (4096, 1024)
    assert ops.get_axpy_tmp_buffer_factor_size(4) == (1, 0)
    assert ops.get_axpy_tmp_buffer_factor_size(2) == (4, 0)


def test_axpy_rounds_halves_once():
    dst, src = np.array([-2048, 7], "float16"), np.array([683, 1], "float16")
    ops.axpy(dst, src, 3, bytearray(1024), 1)
    assert dst.tolist() == [1, 7]  # 3 * 683 is 2049, which no half holds


def test_exp_takes_infinities_at_any_level():
    for level in (0, 8):
        x = np.array([-np.inf, np.inf, np.nan, 0], "float32")
        ops.exp(x, x, taylor_expand_level=level)
        assert_array_equal(x, [0, np.inf, np.nan, 1])


def test_softmax_does_not_overflow():
    x = np.array([1e4, 1e4, -np.inf], "float32")
    ops.softmax(x, x)
    assert x.tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint8", "int32"])
def test_topk_is_a_stable_sort(dtype):
    src = np.random.default_rng(0).integers(-9, 9, (50, 40)).astype(dtype)
    for k in (0, 1, 7, 40):
        dst, index = np.empty((50, k), dtype), np.empty((50, k), "int16")
        ops.topk(dst, index, src)
        assert_array_equal(index, np.argsort(-src.astype(float), kind="stable")[:, :k])
        assert_array_equal(dst, np.take_along_axis(src, index, 1))


def test_topk_puts_nan_last_and_takes_both_zeros_as_equal():
    dst, index = np.empty(5, "float32"), np.empty(5, "int64")
    ops.topk(dst, index, np.array([np.nan, -0.0, 0.0, -1.5, np.inf], "float32"))
    assert index.tolist() == [4, 1, 2, 3, 0]


def test_nothing_to_do_is_no_error(case):
    assert case.run(case.source((0, 4)), None).size == 0


X, Y = np.zeros(512, "float32"), np.zeros(512, "float32")
FROZEN = np.frombuffer(bytes(2048), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.axpy(X, X, 1), "dst and src must not overlap"),
        (lambda: ops.axpy(X.astype("float16"), Y, 1), "does not go with"),
        (lambda: ops.exp(X, Y, X), "tmp_buffer and dst must not overlap"),
        (lambda: ops.exp(X, Y, Y), "tmp_buffer and src must not overlap"),
        (lambda: ops.exp(X, Y, bytes(4096)), "must be writable"),
        (lambda: ops.exp(X, Y, 4096), "must be contiguous memory"),
        (lambda: ops.exp(X, FROZEN, is_reuse_source=True), "src is read-only"),
        (lambda: ops.softmax(X.reshape(2, -1), Y), "has the shape"),
        (lambda: ops.normalize(X, Y, 0, 0), "std cannot be 0"),
        (lambda: ops.normalize(X, Y, [1, 2], 1), "2 values of mean and std do not fit"),
        (lambda: ops.normalize(X, Y, Y[:, None], 1), r"last axis, so cannot be \(512, 1\)"),
        (lambda: ops.quantize(X.astype("int8"), Y, 0), "scale must be"),
        (lambda: ops.quantize(X.astype("int8"), Y, 1, 128), "128 does not fit in int8"),
        (lambda: ops.topk(X, np.zeros(512, "int8"), Y), "cannot count to 511"),
        (lambda: ops.topk(X, np.zeros(512, "int32"), Y[:3]), "last axis that may be shorter"),
        (lambda: ops.get_exp_max_min_tmp_size([1], 3), "type_size is 1, 2, 4 or 8"),
    ],
)
def test_a_bad_call_names_its_fault(call, message):
    with pytest.raises(InvalidInput, match=message):
        call()
