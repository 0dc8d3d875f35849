"""Verdicts, metrics and reports, on dumps that the tests write themselves."""

import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner

from inferd.tools.cli import main
from tests.support.dumps import layer, tensor, write_dump

NPU = "ethos-u-emulator"


def run(*arguments):
    return CliRunner().invoke(main, ["dump", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def compare(tmp_path):
    """Returns the CSV's rows, with the exit status checked against them."""

    def compare(a, b, *options):
        folders = write_dump(tmp_path / "a", *a), write_dump(tmp_path / "b", *b)
        done = run("compare", *folders, "--csv", "-", *options)
        rows = list(csv.DictReader(done.stdout.splitlines()))
        assert done.exit_code == any(row["verdict"] == "diverges" for row in rows), done.output
        return rows

    return compare


def verdicts(rows):
    return [row["verdict"] for row in rows]


def test_metrics_match_their_definitions(compare):
    rng = np.random.default_rng(0)
    b = rng.normal(size=200_000).astype("float32")
    b[:10] = 0
    a = (b + rng.normal(0.01, 0.1, b.size)).astype("float32")
    (row,) = compare([layer(tensor("y", a))], [layer(tensor("y", b))])
    a, b = a.astype(float), b.astype(float)
    ratios = np.abs(a[10:] / b[10:] - 1)
    p, q = (np.maximum((v - v.min()) / np.ptp(v), 2.0**-23) for v in (a, b))
    p, q = p / p.sum(), q / q.sum()
    expected = {
        "cosine_similarity": a @ b / np.linalg.norm(a) / np.linalg.norm(b),
        "max_absolute_error": np.abs(a - b).max(),
        "accumulated_relative_error": ratios.sum(),
        "relative_euclidean_distance": np.linalg.norm(a - b) / np.linalg.norm(b),
        "kullback_leibler_divergence": p @ np.log(p / q),
        "mean_a": a.mean(),
        "deviation_a": a.std(),
        "mean_b": b.mean(),
        "deviation_b": b.std(),
        "mean_absolute_error": np.abs(a - b).mean(),
        "root_mean_square_error": np.sqrt(np.mean((a - b) ** 2)),
        "max_relative_error": ratios.max(),
        "mean_relative_error": ratios.sum() / a.size,
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (([1, 100], "int8"), ([2, 100], "int8"), "diverges"),
        (([2**62 + 1], "int64"), ([2**62], "int64"), "diverges"),
        (([True], "bool"), ([False], "bool"), "diverges"),
        (([1, 100.001], "float32"), ([1, 100], "float32"), "close"),
        (([1.1, 100], "float32"), ([1, 100], "float32"), "diverges"),
        (([1e-3], "float32"), ([0], "float32"), "diverges"),
        (([np.nan, -np.inf, 1], "float32"), ([np.nan, -np.inf, 1], "float32"), "same"),
        (([np.inf, 1], "float32"), ([1, 1], "float32"), "diverges"),
        (([np.nan], "float32"), ([1], "float32"), "diverges"),
        (([12, 30], "int8", 0.5, 10), ([1.2, 10.1], "float32"), "close"),
        (([12, 30], "int8", 0.5, 0), ([1.2, 10.1], "float32"), "diverges"),
        (([127], "int8", 1 / 256, -128), ([1e-20], "float32"), "diverges"),
        (([-128], "int8", 1 / 256, -128), ([1e-20], "float32"), "close"),
        (([130, 138], "uint8", 0.5, 128), ([2, 10], "int8", 0.5, 0), "same"),
        (([1j], "complex64"), ([2j], "complex64"), "diverges"),
        ((["a", "b"],), (["a", "bc"],), "diverges"),
        ((["1"],), ([1],), "diverges"),
        (([[1, 2]],), ([1, 2],), "same"),
        ((np.ones((2, 3)),), (np.ones((3, 2)),), "diverges"),
        (([],), ([],), "same"),
    ],
)
def test_verdicts_by_type(compare, tmp_path, a, b, verdict):
    rows = compare([layer(tensor("y", *a))], [layer(tensor("y", *b))], "--html", tmp_path / "p")
    assert verdicts(rows) == [verdict]


def test_the_tolerance_is_an_option(compare):
    a, b = ([layer(tensor("y", [value, 100.0]))] for value in (1.1, 1))
    assert verdicts(compare(a, b, "--tolerance", "0.01")) == ["close"]


def test_a_difference_is_followed_through_layers_that_one_run_lacks(compare):
    def model(fault, reshape):
        yield layer(tensor("first", [fault]))
        yield from [layer(tensor("flat", [fault]), reads=["first"])] * reshape
        yield layer(tensor("branch", [0]), reads=["x"])
        yield layer(tensor("last", [fault]), reads=["flat", "branch"])
        yield layer(tensor("apart", [fault]), reads=["branch"])

    rows = compare(model(1, reshape=False), model(0, reshape=True))
    assert verdicts(rows) == ["diverges", "same", "follows divergence", "diverges", "only in B"]


def dense(sums, softmax, kernels="litert-reference", weights=True):
    """The exact products are 2.4375 and 0.25. The first is close enough to a tie to round up."""
    x, w = tensor("x", [[39, 4]], "int8", 1.0), tensor("w", np.eye(2), "int8", 1.0)
    inputs = ([x] if kernels == NPU else [x, w]) * weights
    made, scores = tensor("y", [sums], "int8", 16.0), tensor("p", [softmax], "int8", 1.0)
    return [
        layer(made, *inputs, operator="FULLY_CONNECTED", kernels=kernels),
        layer(scores, operator="SOFTMAX", kernels=kernels, reads=["y"]),
    ]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (([3, 0], 9, NPU), {}, ["rounding", "follows rounding"]),
        (([3, 0], 10, NPU), {}, ["rounding", "diverges"]),
        (([2, 0], 1, NPU), {}, ["same", "diverges"]),
        (([2, 1], 1, NPU), {}, ["diverges", "follows divergence"]),
        (([2, 1], 1, NPU), {"weights": False}, ["rounding", "follows rounding"]),
        (([4, 0], 1, NPU), {"weights": False}, ["diverges", "follows divergence"]),
        (([3, 0], 1), {}, ["diverges", "follows divergence"]),
    ],
)
def test_only_the_npus_own_rounding_is_excused(compare, a, b, expected):
    assert verdicts(compare(dense(*a), dense([2, 0], 0, **b))) == expected


@pytest.mark.parametrize(
    ("kernels", "value", "expected"),
    [(NPU, 4, "follows rounding"), (NPU, 9, "diverges"), ("litert-reference", 4, "diverges")],
)
def test_a_fused_layer_may_round_unseen(compare, tmp_path, kernels, value, expected):
    def sigmoid(value, **labels):
        return layer(tensor("y", [value], "int8", 1 / 256), operator="LOGISTIC", **labels)

    dense = layer(tensor("sums", [0], "int8", 1 / 16), operator="FULLY_CONNECTED")
    rows = compare([sigmoid(value, kernels=kernels)], [dense, sigmoid(0, reads=["sums"])])
    assert verdicts(rows) == [expected, "only in B"]
    hint = "may be in #0 FULLY_CONNECTED sums" if expected == "diverges" else "Known rounding"
    assert hint in run("compare", tmp_path / "a", tmp_path / "b").stdout


@pytest.mark.parametrize(("value", "expected"), [(12, "follows rounding"), (15, "diverges")])
def test_a_fault_does_not_hide_behind_rounding_with_scales_by_channel(compare, value, expected):
    def model(first, second, kernels):
        x, w = tensor("x", [[first]], "int8", 1.0), tensor("w", [[-1], [1], [3]], "int8")
        labels = {"operator": "FULLY_CONNECTED", "kernels": kernels}
        return [layer(x, **labels), layer(tensor("y", [second], "int8", 1.0), x, w, **labels)]

    rows = compare(model(11, [-11, value, 33], NPU), model(10, [-10, 10, 30], "litert-reference"))
    assert verdicts(rows) == ["rounding", expected]


def test_operations_are_compared_on_request(compare, tmp_path):
    a, b = ([layer(tensor("ofm", [v]), part_of="y"), layer(tensor("y", [0]))] for v in (0, 1))
    assert verdicts(compare(a, b)) == ["same"]
    assert run("compare", tmp_path / "a", tmp_path / "b", "--operations").exit_code == 1


def test_the_table_names_the_first_nan_and_what_is_not_matched(tmp_path):
    layers = [layer(tensor("fine", [1.0])), layer(tensor("own", [np.inf]))]
    a = write_dump(tmp_path / "a", *layers, layer(tensor("y", [np.nan]), reads=["own"]))
    b = write_dump(tmp_path / "b", layers[0], layer(tensor("y", [1.0])))
    assert run("compare", a, b).stdout.splitlines()[-5:] == [
        "First layer that diverges: #2 ADD y",
        "In layer 2, NaN or Inf differ in 1 places.",
        "The cause may be in #1 ADD own, which feeds it and is in only one run.",
        "First layer with NaN or Inf in A: #1 ADD own",
        "Not matched, only in A: #1 ADD own",
    ]


def test_names_stay_text(compare, tmp_path):
    names = ["=1+1", " @x", "a;-2", "\t+1", '"><script src=x>', "[red]\x1b[2J"]
    a, b = ([layer(tensor(n, [v]), operator=n, kernels=n) for n in names] for v in (0, 1))
    rows = compare(a, b, "--html", tmp_path / "page.html")
    assert [row["layer"] for row in rows[:4]] == ["'=1+1", "' @x", "a;'-2", "\\t+1"]
    assert [row["operator"] for row in rows] == [row["layer"] for row in rows]
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "page.html").read_text())
    assert not [tag for tag, attributes in tags if tag in ("script", "link") or "src" in attributes]
    assert sum(tag == "circle" and "cx" in attributes for tag, attributes in tags) == len(names)
    for command in (("compare", tmp_path / "a"), ("show",)):
        assert "[red]\\x1b[2J" in run(*command, tmp_path / "b").stdout


def test_what_cannot_be_compared_exits_2(tmp_path):
    y = write_dump(tmp_path / "two/y", layer(tensor("y", [1])))
    z = write_dump(tmp_path / "two/z", layer(tensor("z", [1])))
    (tmp_path / "stats").mkdir()
    (tmp_path / "stats/ADD.y.0.1.2.csv").touch()
    (first,) = write_dump(tmp_path / "mixed", layer(tensor("y", [1]))).iterdir()
    first.with_name(first.name.replace(".0.1.", ".0.2.")).write_bytes(first.read_bytes())
    for arguments, message in [
        ((y, first.parent), "mixes the requests of processes"),
        ((y, z), "no output has the same name"),
        ((y, tmp_path / "two"), "holds 2 dumped requests"),
        ((y, tmp_path / "stats"), "only statistics"),
        ((y, tmp_path / "none"), "No such file"),
        ((y, y, "--html", tmp_path / "none/page.html"), "No such file"),
        ((y, y, "--tolerance", "nan"), "not a number"),
    ]:
        done = run("compare", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_show_lists_statistics_and_exports_arrays(tmp_path):
    x, y = tensor("x", [np.nan, 1, 4]), tensor("../y", [[-3, 4]], "int8", 0.5, -1)
    folder = write_dump(tmp_path / "d", layer(x), layer(y, x))
    (folder / ".DS_Store").touch()
    title, gap, _, first, second = run("show", folder).stdout.splitlines()
    assert (title, gap) == (f"{folder} (litert-reference)", "")
    assert " ".join(first.split()) == "0 x ADD output 0 float64 3 1 4 2.5 1 0"
    assert " ".join(second.split()) == "1 ../y ADD output 0 int8 1x2 -3 4 0.5 0 0 0.5 -1"
    done = run("show", folder, "--layer", "1", "--inputs", "--json", "--export", tmp_path / "npy")
    assert [each["name"] for each in json.loads(done.stdout)["tensors"]] == ["x", "../y"]
    taken, made = sorted((tmp_path / "npy").iterdir())
    assert made.name == "0001.___y.output0.npy"
    np.testing.assert_array_equal(np.load(taken), x[1], strict=True)
    np.testing.assert_array_equal(np.load(made), y[1], strict=True)
    assert "has no layer 'q'" in run("show", folder, "--layer", "q").stderr
