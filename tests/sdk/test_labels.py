"""A label file gives each class its own label, or an error that names the line."""

import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from inferd.sdk import LoadFailed
from inferd.sdk.labels import MAX_LABELS_FILE, embedded_labels, parse_labels, read_labels

NAMES = ["plane", "7up", "tench, Tinca tinca", "3D printer"]


@pytest.mark.parametrize(
    "raw", [b"a b\n\xc3\xa9", b"\xef\xbb\xbfa b\r\n\xc3\xa9\r\n\r\n", b" a b\t\r\r\xc3\xa9\r"]
)
def test_labels_are_read_as_editors_save_them(tmp_path, raw):
    (tmp_path / "labels.txt").write_bytes(raw)
    assert read_labels(tmp_path / "labels.txt", 2) == ["a b", "é"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_labels_in_another_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "labels.txt").write_text("cat\ncafé\n", encoding)
    with pytest.raises(LoadFailed, match=r"labels\.txt is not UTF-8"):
        read_labels(tmp_path / "labels.txt", 2)


FORMS = ["{} {}", "{}  {}", "{}\t{}", "{}:{}", "{}: '{}',", '{},"{}"', "{};{};;", "{}={}", "{}|{}"]
FORMS += ["{:.1f},{}", "{:.2E}\t{}", "{}\xa0{}"]
FORMS += ["{}. {}", "{}) {}", "{} - {}", "[{}] {}", "{:03} {}", '"{1}",{0}', "{1}\t{0}", "{1} {0}"]


@given(
    st.sampled_from(FORMS),
    st.permutations(range(4)),
    st.sampled_from([0, 1]),
    st.sampled_from(["", "# my labels\n", "Labels of my model\n\n"]),
)
def test_numbered_lines_in_any_form_and_order(form, order, start, title):
    assume(form != "{1} {0}" or not start)  # "Gate 1" and "Platform 2" are labels
    text = title + "\n".join(form.format(at + start, NAMES[at]) for at in order)
    assert parse_labels(text, 4) == NAMES


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("3 dog\n0 plane", "plane|1|2|dog"),
        ("2 cat\n3 dog", "0|1|cat|dog"),
        ("1 a\n2 b\n4 d", "a|b|2|d"),
        ("0 background\n1 a\n2 b\n3 c\n4 d", "a|b|c|d"),
        ("a\n\nc\nd\n\n", "a|1|c|d"),
        ("0 0\n2 2\n1 1\n3 3", "0|1|2|3"),
        ('index,mid,display_name\n2,/m/2,"b, c"\n0,/m/0,a', "a|1|b, c|3"),
        ("Label;ID\nb;2\na;0", "a|1|b|3"),
        ("names:\n  0: a\n  3: d", "a|1|2|d"),
        ("names:\xa0\n  0:\xa0a\n  3: d\xa0e", "a|1|2|d e"),
        ("nc: 4\nnames:  # all\n  0: a  # checked\n  # 1: b\n  3: C# #1", "a|1|2|C#"),
        ("names: [no,\n  on,\n  1.0,\n  'a: b']", "no|on|1.0|a: b"),
        ("all: &all\n- 1 a\n- 2 b\n-\n- null\nnames:  # see above\n  *all", "1 a|2 b|2|null"),
        ("0 a\n1 b\n2 c\n3 d\n4 spare", "a|b|c|d"),
        ("0 a\n2 c\n3 d\n4 spare\n5 spare", "a|1|c|d"),
        ("'a',\n'b',\n'c',\n'd'", "a|b|c|d"),
        ('["1 a", "", ",", " d"]', "1 a|1|,| d"),
        ("names:\n  0: a\n  3: d\n\n# Where from\ndownload: |\n  1 + 1", "a|1|2|d"),
        ("names:\n- a\n- 'b'\n- c\n- d\nnc: 4", "a|b|c|d"),
        ("names:\n- a\n#- b\n- c\n- d\n- e\nval2: x\nkpt-shape: y", "a|c|d|e"),
        ("nc: 4\ntrain: x\nval: y\nnames: {0: 'a', 3: 'd'}", "a|1|2|d"),
        ("train: x\nval: y\nnc: 4\nnames: ['a', 'b', 'c', 'd']", "a|b|c|d"),
        ("names: ['a', 'b',  # two\n        'c', 'd']\n\nsource:\n  version: 1", "a|b|c|d"),
        ("{0: 'a',\n 1: \"b's\",\n 3: 'd'}", "a|b's|2|d"),
        ("{0: 'a', 1: 'b', 2: 'c', 3: 'd'}", "a|b|c|d"),
        ("['a',\n 'b',\n 'c',\n 'd']", "a|b|c|d"),
        (json.dumps(["a", "b", "c", "d"], indent=1), "a|b|c|d"),
        (json.dumps({"2": ["n02", "b"], "0": ["n00", "a"]}), "a|1|b|3"),
        (json.dumps({"b": 2, "a": 0}), "a|1|b|3"),
        (json.dumps({"size": 8, "id2label": {"3": "d"}}), "0|1|2|d"),
    ],
)
def test_files_as_they_are_published(text, wanted):
    assert parse_labels(text, 4) == wanted.split("|")


@pytest.mark.parametrize(
    "names",
    [
        "3|1|2|0",
        "7up|3D printer|4x4|2CV",
        "10 dollars|5 euros|20 pounds|50 yen",
        "0 fingers|2 fingers|1 finger|3 fingers",
        "1 euro coin|2 euro note|button|washer",
        "0-2|4-6|8-12|15-20",
        "0 - 2|4 - 6|8 - 12|15 - 20",
        "0.5 l|1.5 l|1 l|2 l",
        "class 1|class 0|class 3|class 2",
        "Gate 2|Platform 1|Exit 3|Door 4",
        "#1|#2|[a]|{b}",
        ",|;|a,|''",
    ],
)
def test_a_label_with_a_number_in_it_is_no_numbered_line(names):
    assert parse_labels(names.replace("|", "\n"), 4) == names.split("|")


@pytest.mark.parametrize(
    "names",
    [
        ["1 person", "2 people", "3 or more"],
        [",", ";", " ", '"a"'],
        sorted(f"{at}. thing {chr(96 + at)}" for at in range(1, 11)),
        ["names:", "- a"],
    ],
)
def test_inside_a_model_and_in_a_list_a_place_is_a_class_and_text_stays(names):
    assert embedded_labels("\r\n".join(names) + "\r\n") == names
    assert parse_labels(json.dumps(names), len(names)) == names


@pytest.mark.parametrize("form", ["{}. {}", "{} {}", "{}: {}"])
def test_numbered_lines_that_are_sorted_as_text_are_refused(form):
    lines = [form.format(at, chr(96 + at)) for at in range(1, 11)]
    assert parse_labels("\n".join(lines), 10) == list("abcdefghij")
    with pytest.raises(LoadFailed, match="sorted as text"):
        parse_labels("\n".join(sorted(lines)), 10)


def test_a_spare_line_does_no_harm_and_those_of_another_model_are_refused():
    names = [f"{chr(97 + at % 26)}{chr(97 + at // 26)}x" for at in range(91)]
    text = "\n".join(f"{at}  {name}" for at, name in enumerate(names))
    assert parse_labels(text, 90) == names[:90]
    with pytest.raises(LoadFailed, match="classes go from 0 to 79"):
        parse_labels(text, 80)


@pytest.mark.parametrize("text", ["- yes\n- no", "1: no\n0: yes", '"names": [yes, no]'])
def test_a_yaml_file_may_hold_nothing_but_labels(tmp_path, text):
    (tmp_path / "labels.yml").write_text(text)
    assert read_labels(tmp_path / "labels.yml", 2) == ["yes", "no"]


def test_json_that_is_cut_short_is_not_read_line_by_line():
    with pytest.raises(LoadFailed, match="not valid JSON"):
        parse_labels('[\n"a",\n"b",', 3, ".json")


@pytest.mark.parametrize("first", ["background", "__background__", "BACKGROUND", "???"])
def test_a_background_that_the_model_does_not_score_is_left_out(first):
    assert parse_labels(f"{first}\na\nb", 2) == ["a", "b"]
    assert parse_labels(f"{first}\na\nb", 3) == [first, "a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 a\n1 b\n\n1 c\n3 d", "line 4 has the number 1, as line 2 has"),
        ("0 a\n1 b\n2 c\n7 d", "line 4 has the number 7, and the model's classes go from 0 to 3"),
        ("0 a\n1 b\nc\n3 d", "line 3, 'c', has no number"),
        ("0,a\n#REF!,b\n2,c\n3,d", "line 2, '#REF!,b', has no number"),
        ("0 a\n1 b\n2 c", "to 2 in line 3, and the model has 4 classes"),
        ("2 b\n1 a\n3 c", "line 2 has the lowest number, 1, which may mean"),
        ("id,name\n0,a\nb", "line 3, 'b', does not fit the columns of line 1"),
        ("name\na\nb\nc\nd", "scores 4 classes, and there are 5 labels"),
        ("path: x\nnames:\n  0: a\n  0: b", "line 4 has the number 0, as line 3 has"),
        ("path: x\nnames:\n  - a\n  - b", "scores 4 classes, and there are 2 labels"),
        ("names: [a,\n  b: c: d]", "not valid YAML: .* line 2"),
        ("names:\n- a\n- [b, c]", "line 3 holds more than a label"),
        ("names:\nnc: 4", "no list or table of labels"),
        pytest.param("names: " + "[" * 9999, "not valid YAML", id="nested"),
        ('["a", "", "b", "c", "d"]', "scores 4 classes, and there are 5 labels"),
        ("0 N/A\n1 a\n2 b\n3 c\n4 d", "line 5 has the number 4, and the model's classes go"),
        ("0 background\n1 a\n2 b\n3 c\n4 d\n5 e", "line 6 has the number 5"),
        ("1 a\n2 b\n3 c\n4 d\n5 e", "line 1 has the lowest number, 1, which may mean"),
        ('item {\n  id: 1\n  name: "cat"\n}', "TensorFlow's text format"),
        ("\n \n", "no labels"),
        ('{"a": "b"}', "'a', which is no class with a label"),
    ],
)
def test_what_is_ambiguous_is_refused(text, message):
    with pytest.raises(LoadFailed, match=message):
        parse_labels(text, 4)


@pytest.mark.parametrize("text", ["a,sure\nb,", "0,a\n1,b,sure", "b;1;sure\na;0;", "0\ta\tx\n1\tb"])
def test_a_spreadsheet_with_a_further_column_needs_a_header(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(LoadFailed, match=r"line \d, .* has more columns"):
        read_labels(tmp_path / "labels.csv", 2)


@pytest.mark.parametrize(
    "text", ['"a, b"\nc', '0,"a, b"\n1,c,', "0;a, b\n1;c", "id;name;note\n0;a, b;x\n1;c;y"]
)
def test_a_comma_inside_a_cell_is_no_column(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    assert read_labels(tmp_path / "labels.csv", 2) == ["a, b", "c"]


@pytest.mark.parametrize("piece", [" ", "1", "1 ", ",", "'", "["])
def test_one_long_line_takes_no_longer_than_its_length(piece):
    with pytest.raises(LoadFailed, match="1 labels"):
        parse_labels("x" + piece * (MAX_LABELS_FILE // 16) + "x", 4)
