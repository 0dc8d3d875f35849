"""Label files, as people publish and type them.

In a list, and inside a model, a label's place is its class and its text stays as it is. Only the
lines of a text file may be numbered. A label can start with a number too ("10 dollars"), so that is
decided for the whole file, with the model's number of classes at hand.
"""

import ast
import csv
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from inferd.ipc.errors import LoadFailed

__all__ = ["MAX_LABELS_FILE", "embedded_labels", "literal", "parse_labels", "read_labels", "scored"]

MAX_LABELS_FILE = 2**22
_MAX_LITERAL = 2**18  # Python's parser takes some hundred bytes for each that it reads
_MAX_YAML = 2**20  # its parser takes some seconds for that

# Lines past the last class. COCO's 90 numbers, for a model with its 80 classes, have ten too many.
_MAX_SPARE = 8

# What a file may list before the classes of a model that has no score for it.
_NO_CLASS = ("background", "???", "unlabeled", "unlabelled")
_MAYBE_NO_CLASS = (*_NO_CLASS, "bg", "dummy", "empty", "na", "none", "null", "unknown", "void")

_WHOLE = r"\d{1,9}(?:(?:\.\d{1,20})?[eE]\+0\d|\.0{1,20})?"  # as spreadsheets write them too
_NUMBER = rf"""["']?(?P<number>{_WHOLE})["']?"""
_NUMBER_FIRST = re.compile(
    rf"[\[(]?{_NUMBER}(?:\s*+[:,;=|)\]]|\.(?![0-9])|\s*+-(?!\s*[0-9]++\b)|\s++(?!-))(?P<name>.+)"
)
_NUMBER_LAST = re.compile(rf"(?P<name>.+)[:,;=|\t] {{0,4}}{_NUMBER}")
_NUMBER_LAST_WORD = re.compile(r"(?P<name>.*[^-\s]) {1,4}(?P<number>[0-9]{1,9})")
_NUMBER_COLUMNS = ("id", "index", "idx", "number", "no", "classid", "classindex", "labelid")
_NAME_COLUMNS = ("displayname", "name", "classname", "labelname", "label", "class", "category")

_HINT = "if the numbers belong to the labels, give the option `labels` as a list"


class _Entry(NamedTuple):
    line: int
    number: int
    name: str


def read_labels(path: Path, classes: int | None, name: object = None) -> list[str]:
    """One label for each class. Messages call the file `name`, if that is given."""
    name = name or path
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LABELS_FILE + 1)
    except OSError as error:
        raise LoadFailed(f"cannot read the labels in {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise LoadFailed(f"{name} is not UTF-8 text (see byte {error.start})") from None
    if len(text) > MAX_LABELS_FILE:
        raise LoadFailed(f"{name} is longer than the limit of {MAX_LABELS_FILE} characters")
    if "\0" in text:
        raise LoadFailed(f"{name} is not UTF-8 text (it holds a zero byte)")
    try:
        return parse_labels(text, classes, Path(str(name)).suffix.lower())
    except LoadFailed as error:
        raise LoadFailed(f"{name}: {error}") from None


def embedded_labels(text: str) -> list[str]:
    """The labels of a file inside a model, in which every line is a class."""
    return _listed(re.split(r"\r\n?|\n", text.rstrip("\r\n"))) if text.strip() else []


def parse_labels(text: str, classes: int | None, suffix: str = "") -> list[str]:
    """One label for each class. `classes` is None if the model does not show how many it has."""
    text = text.replace("\ufeff", "")
    if not text.strip():
        raise LoadFailed("it holds no labels")
    if suffix in (".yaml", ".yml") or re.search(
        r"^names:[ \t\xa0]*+([\[{#]|$)", text, re.MULTILINE
    ):
        return _from_yaml(text.replace("\xa0", " "), classes)
    if re.search(r"^item\s*+:?\s*+\{", text, re.MULTILINE):
        raise LoadFailed(
            "it is a label map in TensorFlow's text format, whose ids may or may not be the "
            "model's classes; write its names one to a line, in the order of the classes"
        )
    stored = literal(text)
    if isinstance(stored, list):
        if not all(isinstance(each, str | int) for each in stored):
            raise LoadFailed("its list holds more than labels")
        return _counted(_listed([str(each) for each in stored]), classes)
    if isinstance(stored, dict):
        inner = stored.get("id2label")
        table = inner if isinstance(inner, dict) else stored
        return _by_number([_pair(at, *pair) for at, pair in enumerate(table.items(), 1)], classes)
    if suffix == ".json":
        raise LoadFailed("it is not valid JSON, or holds neither a list nor a table")
    return _from_lines(text.replace("\xa0", " "), classes, suffix in (".csv", ".tsv"))


def literal(text: str) -> object:
    """The list or table that `text` spells in JSON or as Python prints it, or else the text."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _MAX_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
    return text


def scored(labels: Sequence[str], classes: int | None) -> list[str]:
    """The labels without a leading background for which the model has no score."""
    spare = len(labels) - 1 == classes and _word(labels[0]) in _NO_CLASS
    return list(labels[1:] if spare else labels)


def _from_yaml(text: str, classes: int | None) -> list[str]:
    """The list or table under `names`, or else the one that the whole file is."""
    import yaml  # which would cost every other worker its memory

    if len(text) > _MAX_YAML:
        raise LoadFailed(f"it is longer than the limit for YAML, of {_MAX_YAML} characters")
    try:
        # Nodes have lines, and keep their text. Loaded, the words "no" and "on" would be booleans.
        node: Any = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise LoadFailed(f"it is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if isinstance(node, yaml.MappingNode):
        node = next((value for key, value in node.value if key.value == "names"), node)

    def text_of(item: yaml.Node) -> str:
        if not isinstance(item, yaml.ScalarNode):
            raise LoadFailed(f"line {item.start_mark.line + 1} holds more than a label")
        return str(item.value)

    if isinstance(node, yaml.SequenceNode):
        return _counted(_listed([*map(text_of, node.value)]), classes)
    if not isinstance(node, yaml.MappingNode):
        raise LoadFailed("it has no list or table of labels under `names`")
    entries = [_pair(k.start_mark.line + 1, text_of(k), text_of(v)) for k, v in node.value]
    return _by_number(entries, classes)


def _from_lines(text: str, classes: int | None, spreadsheet: bool) -> list[str]:
    lines = [line.strip() for line in text.split("\n")]
    rows = [line.rstrip(",;\t ") for line in lines]  # without a spreadsheet's empty cells
    entries = _table(rows)
    if not entries:
        entries = _numbered(rows, classes)
        if spreadsheet:
            _check_columns(rows, entries)
    if entries:
        return _by_number(entries, classes)
    # A comma that ends every line parts the labels. One that ends only some is their text.
    ends = [line[-1] for line in lines if line][:-1]
    parted = spreadsheet or set(ends) in ({","}, {";"})
    return _by_place([*map(_name, rows if parted and any(rows) else lines)], classes)


def _listed(names: Sequence[str]) -> list[str]:
    """A class with no label gets its number."""
    return [name or str(at) for at, name in enumerate(names)]


def _counted(labels: list[str], classes: int | None) -> list[str]:
    if not labels:
        raise LoadFailed("it holds no labels")
    if classes not in (None, len(rest := scored(labels, classes))):
        raise LoadFailed(f"the model scores {classes} classes, and there are {len(labels)} labels")
    return labels if classes is None else rest


def _by_place(names: list[str], classes: int | None) -> list[str]:
    """Empty lines are classes only if the count is then right."""
    filled = [name for name in names if name]
    last = max((at for at, name in enumerate(names, 1) if name), default=0)
    if classes is None and len(filled) < last:
        raise LoadFailed(f"line {names.index('') + 1} is empty, and may or may not be a class")
    return _counted(_listed(names[:last]) if last == classes else filled, classes)


def _by_number(entries: Sequence[_Entry], classes: int | None) -> list[str]:
    if not entries:
        raise LoadFailed("it holds no labels")
    seen: dict[int, _Entry] = {}
    for each in entries:
        if (first := seen.setdefault(each.number, each)) is not each:
            raise LoadFailed(
                f"line {each.line} has the number {each.number}, as line {first.line} has; {_HINT}"
            )
    low, high = seen[min(seen)], seen[max(seen)]
    from_one = low.number == 1 or (low.number == 0 and _word(low.name) in _NO_CLASS)
    start = int(from_one and high.number == classes)
    if low.number == 1 and not start:
        raise LoadFailed(
            f"line {low.line} has the lowest number, 1, which may mean the first class or the "
            "second; count from 0, and give class 0 a line"
        )
    count = min(high.number + 1, MAX_LABELS_FILE) if classes is None else classes
    if high.number - start >= count and not _ends_in_spares(seen, count):
        raise LoadFailed(
            f"line {high.line} has the number {high.number}, and the model's classes go from 0 to "
            f"{count - 1}; {_HINT}"
        )
    if high.number + 1 == len(seen) < count:  # such as COCO's list of 80 for a model with its 90
        raise LoadFailed(
            f"the numbers run without a gap to {high.number} in line {high.line}, and the model "
            f"has {count} classes, so these may be another model's labels"
        )
    names = {number - start: each.name for number, each in seen.items()}
    return _listed([names.get(at, "") for at in range(count)])


def _ends_in_spares(seen: Mapping[int, _Entry], classes: int) -> bool:
    """Whether the numbers past the last class cast no doubt on the others.

    They do if class 0 may be one that the model leaves out, or if there is a line for each class,
    since the numbers may then be those of a data set, and the classes be in the lines' order.
    """
    starts_surely = 0 in seen and _word(seen[0].name) not in _MAYBE_NO_CLASS
    return starts_surely and len(seen) != classes and max(seen) < classes + _MAX_SPARE


def _numbered(lines: Sequence[str], classes: int | None) -> list[_Entry]:
    """The numbered lines, or nothing if the lines are labels as they stand."""
    filled = {at: line for at, line in enumerate(lines, 1) if line and not line.startswith("# ")}
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST, _NUMBER_LAST_WORD):
        matches = {at: match for at, line in filled.items() if (match := pattern.fullmatch(line))}
        entries = [_Entry(at, _whole(m["number"]), _name(m["name"])) for at, m in matches.items()]
        if 2 * len(entries) <= len(filled) and len(entries) != classes:
            continue
        lowest = min((each.number for each in entries), default=2)
        if pattern is _NUMBER_LAST_WORD and lowest:  # "Gate 1" and "Exit 2" are labels
            continue
        if classes in (None, len(filled)):  # there is a line for each class, so places would do
            alike = len({each.name.casefold().rstrip("s") for each in entries}) == 1 < len(entries)
            if alike or lowest > 1 or (lowest and len(entries) < 0.8 * len(filled)):
                continue
        complete = classes is not None and len(entries) >= classes
        for at, line in filled.items():
            if at in matches or line.isdecimal():
                continue
            if not (complete and at < entries[0].line):  # which makes it a title
                raise LoadFailed(f"line {at}, {line[:40]!r}, has no number, and other lines have")
        if len(entries) == classes and _sorted_as_text(
            entries, [*map(filled.__getitem__, matches)]
        ):
            raise LoadFailed(
                "its lines are sorted as text, with 10 before 2, as folders are for training, so "
                f"either their places or their numbers may be the classes; {_HINT}, and otherwise "
                "sort the lines by number"
            )
        return entries
    return []


def _sorted_as_text(entries: Sequence[_Entry], lines: list[str]) -> bool:
    """Whether the lines start with numbers that are in a dictionary's order, and not their own."""
    numbers = [each.number for each in entries]
    in_order = numbers == sorted(numbers, key=str) or lines == sorted(lines)
    return in_order and numbers != sorted(numbers) and all(line[0].isdigit() for line in lines)


def _table(lines: Sequence[str]) -> list[_Entry]:
    """A spreadsheet's export, if its first row names a column of numbers and one of labels."""
    first = next((at for at, line in enumerate(lines) if line), 0)
    for delimiter in ",;\t|":
        header = [_word(cell) for cell in lines[first].split(delimiter)]
        numbers = [header.index(each) for each in _NUMBER_COLUMNS if each in header]
        names = [header.index(each) for each in _NAME_COLUMNS if each in header]
        if not numbers or not names:
            continue
        entries: list[_Entry] = []
        for at, line in enumerate(lines[first + 1 :], first + 2):
            try:
                if row := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)):
                    if len(row) > len(header) or not re.fullmatch(_WHOLE, row[numbers[0]].strip()):
                        raise ValueError
                    entries.append(_Entry(at, _whole(row[numbers[0]]), row[names[0]].strip()))
            except (csv.Error, ValueError, IndexError):
                raise LoadFailed(
                    f"line {at}, {line[:40]!r}, does not fit the columns of line {first + 1}"
                ) from None
        return entries
    return []


def _check_columns(lines: Sequence[str], entries: Sequence[_Entry]) -> None:
    """With no header, a further column would become a part of the label."""
    rows = {each.line: lines[each.line - 1] for each in entries} or dict(enumerate(lines, 1))
    bare = {at: re.sub('"[^"]*+"', "", line) for at, line in rows.items()}
    delimiter = re.search("[,;\t]", "".join(bare.values()))
    for at, line in bare.items():
        if delimiter and line.count(delimiter[0]) > bool(entries):
            raise LoadFailed(
                f"line {at}, {rows[at][:40]!r}, has more columns than a label and its number; "
                "add a header with `id` and `name`, or put the label in quotes"
            )


def _pair(line: int, key: object, value: object) -> _Entry:
    """A number and its label, either way round. Keras has [identifier, label] for a label."""
    number, name = (str(value), key) if isinstance(value, int) else (str(key), value)
    name = name[-1] if isinstance(name, list) and name else name
    if not re.fullmatch("[0-9]{1,9}", number) or not isinstance(name, str):
        raise LoadFailed(f"its table has {str(key)[:40]!r}, which is no class with a label")
    return _Entry(line, int(number), name)


def _whole(text: str) -> int:
    return round(float(text))


def _name(text: str) -> str:
    """The label without the quotes of a spreadsheet or a program."""
    text = text.strip()
    if quoted := re.fullmatch(r"""(["'])(.+)\1""", text):
        return quoted[2].replace(quoted[1] * 2, quoted[1]).strip()
    return text


def _word(label: str) -> str:
    return re.sub(r"[^\w?]|_", "", label.casefold())
