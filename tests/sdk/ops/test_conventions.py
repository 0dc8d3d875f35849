"""The API standard's rules, over every public operator."""

import inspect

import pytest

from inferd.sdk import ops
from inferd.sdk.ops import basic, high_level

# The only names that a parameter may have, in the only order.
VOCABULARY = (
    *("dst", "dst_index", "src", "src0", "src1", "scalar", "mean", "std", "scale", "zero_point"),
    *("tmp_buffer", "count", "round_mode", "taylor_expand_level", "is_reuse_source", "tiling"),
)


def operators(module):
    return [
        each
        for name, each in inspect.getmembers(module, inspect.isfunction)
        if each.__module__ == module.__name__ and not name.startswith("_")
    ]


def parameters(function):
    return inspect.signature(function).parameters


@pytest.mark.parametrize("operator", operators(basic) + operators(high_level))
def test_the_destination_comes_first_and_names_are_shared(operator):
    names = list(parameters(operator))
    assert names[0] == "dst"
    assert names == [name for name in VOCABULARY if name in names]
    assert [name for name in names if name.startswith("src")] in (["src"], ["src0", "src1"])
    assert inspect.signature(operator).return_annotation is None
    assert operator.__doc__
    assert operator.__name__ in ops.__all__


def test_a_name_has_one_type_and_default_everywhere():
    forms = {}
    for operator in operators(basic) + operators(high_level):
        for name, each in parameters(operator).items():
            form = each.annotation, each.default
            assert forms.setdefault(name, form) == form, (operator, name)
    assert set(forms) == set(VOCABULARY)


@pytest.mark.parametrize("operator", operators(basic))
def test_a_basic_operator_has_both_modes(operator):
    assert {"count", "tiling"} <= set(parameters(operator))
    assert set(ops.Tiling.__annotations__) == {"repeat", "mask", "block_stride", "repeat_stride"}


@pytest.mark.parametrize("operator", operators(high_level))
def test_a_high_level_operator_has_scratch_and_its_sizes(operator):
    assert {"tmp_buffer", "is_reuse_source"} <= set(parameters(operator))
    sizes = getattr(ops, f"get_{operator.__name__}_max_min_tmp_size")
    factors = getattr(ops, f"get_{operator.__name__}_tmp_buffer_factor_size")
    assert list(parameters(sizes)) == ["src_shape", "type_size", "is_reuse_source"]
    assert list(parameters(factors)) == ["type_size", "is_reuse_source"]
