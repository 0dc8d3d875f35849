"""Label files, as people publish and type them.

A line's place is its class, unless the lines are numbered. A label can start with a number too
("10 dollars"), so that is decided for the whole file, with the model's number of classes at hand.
"""

import ast
import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferd.ipc.errors import LoadFailed

__all__ = ["MAX_LABELS_FILE", "embedded_labels", "literal", "parse_labels", "read_labels", "scored"]

MAX_LABELS_FILE = 2**22
_MAX_LITERAL = 2**18  # Python's parser takes some hundred bytes for each that it reads

# What a file may list before the classes of a model that has no score for it.
_NO_CLASS = ("background", "???", "unlabeled", "unlabelled")

_WHOLE = r"\d{1,9}(?:(?:\.\d{1,20})?[eE]\+0\d|\.0{1,20})?"  # as spreadsheets write them too
_NUMBER = rf"""["']?(?P<number>{_WHOLE})["']?"""
_NUMBER_FIRST = re.compile(
    rf"[\[(]?{_NUMBER}(?:\s*+[:,;=|)\]]|\.(?![0-9])|\s*+-(?!\s*[0-9]++\b)|\s++(?!-))(?P<name>.+)"
)
_NUMBER_LAST = re.compile(rf"(?P<name>.+)[:,;=|\t] {{0,4}}{_NUMBER}")
_NUMBER_LAST_WORD = re.compile(r"(?P<name>.*[^-\s]) {1,4}(?P<number>[0-9]{1,9})")
_NUMBER_COLUMNS = ("id", "index", "idx", "number", "no", "classid", "classindex", "labelid")
_NAME_COLUMNS = ("displayname", "name", "classname", "labelname", "label", "class", "category")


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
        return parse_labels(text, classes, str(name).lower().endswith((".csv", ".tsv")))
    except LoadFailed as error:
        raise LoadFailed(f"{name}: {error}") from None


def embedded_labels(text: str) -> list[str]:
    """Of a file inside a model, in which every line is a class."""
    lines = [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []
    with suppress(LoadFailed):
        return parse_labels(text, len(lines))
    return lines


def parse_labels(text: str, classes: int | None, spreadsheet: bool = False) -> list[str]:
    """`classes` is None if the model does not show it. A class with no label gets its number."""
    text = _from_yaml(text.replace("\ufeff", "").replace("\xa0", " "))
    lines = [line.strip().rstrip(",;\t ") for line in text.split("\n")]
    if not any(lines):
        raise LoadFailed("it holds no labels")
    stored = literal(text)
    if isinstance(stored, list):
        if not all(isinstance(each, str | int) for each in stored):
            raise LoadFailed("its list holds more than labels")
        return _by_place([str(each) for each in stored], classes)
    if isinstance(stored, dict):
        inner = stored.get("id2label")
        return _by_number(_pairs(inner if isinstance(inner, dict) else stored), classes)
    if not (entries := _table(lines)):
        entries = _numbered(lines, classes)
        if spreadsheet:
            _check_columns(lines, entries)
    return _by_number(entries, classes) if entries else _by_place([*map(_name, lines)], classes)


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
    """Without a leading background for which the model has no score."""
    spare = len(labels) - 1 == classes and _word(labels[0]) in _NO_CLASS
    return list(labels[1:] if spare else labels)


def _from_yaml(text: str) -> str:
    """Of a data set's file, only what stands under `names`. Numbered lines keep their places."""
    if not (key := re.search(r"^names:[ \t]*+(?=[\[{#]|$)", text, re.MULTILINE)):
        return text
    block = re.split(r"\n[A-Za-z_][\w-]*+:", text[key.end() :], maxsplit=1)[0]
    block = re.sub(r"(?<!\S)# .*|^ *+#.*", "", block, flags=re.MULTILINE)
    if block.lstrip().startswith(("[", "{")) and isinstance(literal(block), str):
        raise LoadFailed("its `names` cannot be read; put quotes around each label in its brackets")
    block = re.sub("^ *+- ", "", block, flags=re.MULTILINE)
    numbered = re.match(r"\s*+\d++:", block)
    return "\n" * text.count("\n", 0, key.start()) + block if numbered else block.strip()


def _by_place(names: list[str], classes: int | None) -> list[str]:
    filled = [name for name in names if name]
    last = max((at for at, name in enumerate(names, 1) if name), default=0)
    if classes is None and len(filled) < last:
        raise LoadFailed(f"line {names.index('') + 1} is empty, and may or may not be a class")
    if classes in (None, len(filled)):
        return filled
    if last == classes:
        return [name or str(at) for at, name in enumerate(names[:last])]
    if len(rest := scored(filled, classes)) == classes:
        return rest
    raise LoadFailed(f"the model scores {classes} classes, and there are {len(filled)} labels")


def _by_number(entries: Sequence[_Entry], classes: int | None) -> list[str]:
    hint = "if the numbers belong to the labels, give the option `labels` as a list"
    seen: dict[int, _Entry] = {}
    for each in entries:
        if (first := seen.setdefault(each.number, each)) is not each:
            raise LoadFailed(
                f"line {each.line} has the number {each.number}, as line {first.line} has; {hint}"
            )
    low, high = seen[min(seen)], seen[max(seen)]
    from_one = low.number == 1 or (low.number == 0 and _word(low.name) in _NO_CLASS)
    start = int(from_one and high.number == classes)
    if low.number == 1 and (classes is None or high.number < classes):
        raise LoadFailed(
            f"line {low.line} has the lowest number, 1, which may mean the first class or the "
            "second; count from 0, and give class 0 a line"
        )
    count = min(high.number + 1, MAX_LABELS_FILE) if classes is None else classes
    if high.number - start >= count:
        raise LoadFailed(
            f"line {high.line} has the number {high.number}, and the model's classes go from 0 to "
            f"{count - 1}; {hint}"
        )
    if high.number + 1 == len(seen) < count:  # such as COCO's list of 80 for a model with its 90
        raise LoadFailed(
            f"the numbers run without a gap to {high.number} in line {high.line}, and the model "
            f"has {count} classes, so these may be another model's labels"
        )
    return [seen[at + start].name if at + start in seen else str(at) for at in range(count)]


def _numbered(lines: Sequence[str], classes: int | None) -> list[_Entry]:
    """Nothing, if the lines are labels as they stand."""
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
        return entries
    return []


def _table(lines: Sequence[str]) -> list[_Entry]:
    """A spreadsheet's export, if its first row names a column of numbers and one of labels."""
    first = next(at for at, line in enumerate(lines) if line)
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


def _pairs(table: dict[object, object]) -> list[_Entry]:
    """From numbers to labels, or the other way round. Keras has [identifier, label] for a label."""
    entries: list[_Entry] = []
    for key, value in table.items():
        number, name = (str(value), key) if isinstance(value, int) else (str(key), value)
        name = name[-1] if isinstance(name, list) and name else name
        if not re.fullmatch("[0-9]{1,9}", number) or not isinstance(name, str):
            raise LoadFailed(f"its table has {str(key)[:40]!r}, which is no class with a label")
        entries.append(_Entry(len(entries) + 1, int(number), name))
    if not entries:
        raise LoadFailed("it holds no labels")
    return entries


def _whole(text: str) -> int:
    return round(float(text))


def _name(text: str) -> str:
    """Without the quotes of a spreadsheet or a program."""
    text = text.strip()
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", text):
        return quoted[2].replace(quoted[1] * 2, quoted[1]).strip()
    return text


def _word(label: str) -> str:
    return re.sub(r"[^\w?]|_", "", label.casefold())
