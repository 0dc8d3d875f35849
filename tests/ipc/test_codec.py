import datetime
import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from inferd.ipc import messages
from inferd.ipc.codec import MAX_DEPTH, MAX_HEADER
from inferd.sdk import InvalidInput, LimitExceeded, ProtocolError, decode, encode

dtypes = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
    arrays.unicode_string_dtypes(),
)
tensors = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0))
plain = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary()
values = st.recursive(
    plain | st.floats() | tensors | tensors.map(np.transpose),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(plain, inner, max_size=4),
    max_leaves=8,
)


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    else:
        assert repr(got) == repr(sent)


@given(st.lists(values, max_size=4))
def test_values_come_back_with_their_types(sent):
    assert_same(decode(encode(*sent)), tuple(sent))


@pytest.mark.parametrize(
    "value",
    [np.float16(1.5), np.int8(-3), np.float64(2), np.bool_(True), "é" * 9000, b"\0" * 9000],
    ids=lambda value: type(value).__name__,
)
def test_scalars_and_long_strings_keep_their_types(value):
    assert_same(decode(encode(value, [value])), (value, [value]))


def test_a_tuple_comes_back_as_a_list():
    assert decode(encode((1, (2,)))) == ([1, [2]],)


def test_arrays_are_aligned_views():
    first, _, second = decode(encode(np.ones(3, "i1"), "between", np.arange(9.0)[::2]))
    assert first.ctypes.data % 64 == second.ctypes.data % 64 == 0
    assert not first.flags.owndata
    assert second.ctypes.data - first.ctypes.data == 64


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ({1}, "set"),
        (1j, "complex"),
        (datetime.date(2000, 1, 1), "date"),
        (np.array([None]), "object"),
        (np.ma.array([1]), "MaskedArray"),
        (np.zeros(1, "i4,f4"), "f0"),
        (np.datetime64("2000"), "datetime64"),
        ({(1,): 2}, "key of type tuple"),
        (2**64, "64 bits"),
        ("\ud800", "Unicode"),
    ],
    ids=lambda each: ascii(each)[:20],
)
def test_other_types_are_refused_by_name(value, name):
    with pytest.raises(InvalidInput, match=name):
        encode([value])


@pytest.mark.skipif(np.__version__ < "2", reason="numpy 1 has no such array")
def test_a_rank_that_no_decoder_takes_is_refused():
    with pytest.raises(InvalidInput, match="33 dimensions"):
        encode(np.zeros([1] * 33))


def with_header(header):
    return b"IFD1" + struct.pack("<I", len(header)) + header


def test_nesting_has_a_limit_both_ways():
    nested = []
    for _ in range(MAX_DEPTH - 1):
        nested = [nested]
    assert decode(encode(nested)) == (nested,)
    with pytest.raises(InvalidInput, match=f"{MAX_DEPTH} deep"):
        encode([nested])
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(InvalidInput, match=f"{MAX_DEPTH} deep"):
            decode(with_header(b"\x91" * depth + b"\x90"))


def test_the_header_has_a_limit():
    with pytest.raises(LimitExceeded, match=str(MAX_HEADER)):
        decode(b"IFD1" + struct.pack("<I", MAX_HEADER + 1))


@given(st.binary(max_size=60), st.sampled_from([bytes, with_header]))
def test_arbitrary_bytes_decode_or_are_refused(data, wrap):
    try:
        decoded = decode(wrap(data))
    except InvalidInput as error:
        assert str(error)
    else:
        assert_same(decode(encode(*decoded)), decoded)


@given(
    st.integers(0, 9),
    st.sampled_from(["<f4", "|u1", "|O", "<U1", "|V8", "f4", "|S0"]),
    st.lists(st.sampled_from([-1, 0, 1, 16, 17, 64, 65, 2**31, 2**63 - 1]), max_size=3),
)
def test_no_declared_shape_reaches_outside_the_buffer(code, dtype, shape):
    form = msgspec.msgpack.Ext(code, msgspec.msgpack.encode([dtype, shape]))
    data = with_header(msgspec.msgpack.encode([form])).ljust(64, b"\0") + bytes(64)
    try:
        assert len(decode(data)) == 1
    except InvalidInput as error:
        assert "encoded" in str(error)
    else:
        assert np.prod(shape) * np.dtype(dtype).itemsize == 64


def test_every_truncation_is_refused():
    data = encode("text", np.arange(5), {"a": [1.0]})
    for length in range(len(data)):
        with pytest.raises(InvalidInput):
            decode(data[:length])


@given(
    st.binary(max_size=40)
    | st.tuples(st.integers(0, 30), st.lists(plain | st.lists(plain, max_size=4), max_size=7)).map(
        lambda parts: msgspec.msgpack.encode([parts[0], *parts[1]])
    ),
    st.sampled_from([messages.ToWorker, messages.ToServer]),
)
def test_arbitrary_messages_parse_or_are_refused(data, kinds):
    try:
        message = messages.unpack(msgspec.msgpack.Decoder(kinds), data)
    except ProtocolError as error:
        assert "malformed" in str(error)
    else:
        assert isinstance(message, kinds)


@pytest.mark.parametrize(
    "row", [1.5, [1, None], {1: 0.5, "a": 2}, {"a": np.int8(1)}, [np.ones(2)], "text", [], {}]
)
def test_long_lists_come_back_with_their_types(row):
    sent = [row] * 50
    assert_same(decode(encode(sent, [*sent, np.float32(2)])), (sent, [*sent, np.float32(2)]))


@pytest.mark.parametrize("row", [{(1,): 2}, [{1}], {"a": 1j}, 2**64])
def test_a_long_list_hides_no_other_type(row):
    with pytest.raises(InvalidInput, match="cannot encode"):
        encode([row] * 50)


@pytest.mark.parametrize("value", [datetime.datetime.now(datetime.UTC), {(1,): 2}], ids=type)
def test_what_only_messagepack_has_is_refused(value):
    with pytest.raises(InvalidInput, match=r"datetime|tuple"):
        decode(with_header(msgspec.msgpack.encode([{"deep": [value]}])))
