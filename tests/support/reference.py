"""Writes the tables of settings in the manual, from their declarations."""

import json
import re
import typing

import msgspec

from inferd.runtime.config.declarations import installed
from inferd.runtime.config.settings import Config, EngineConfig
from tests.support import ROOT

PAGE = ROOT / "docs/configuration.md"


def table(settings):
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for field in msgspec.structs.fields(settings):
        if field.name == "declared":
            # Installers differ in the order in which they list entry points.
            declared = sorted(installed().declared.settings.items())
            rows += [f"| `{name}` |  | {each.doc} |" for name, each in declared]
            continue
        default = "" if field.default in (None, (), msgspec.NODEFAULT) else field.default
        shown = "" if default == "" else f"`{json.dumps(default)}`"
        rows.append(f"| `{field.name}` | {shown} | {typing.get_args(field.type)[-1].description} |")
    return "\n".join(rows) + "\n"


def with_current_tables(text):
    for heading, settings in (("The service", Config), ("An engine", EngineConfig)):
        pattern = rf"(## {heading}\n\n)(?:\|.*\n)*"
        text, count = re.subn(pattern, lambda found, s=settings: found[1] + table(s), text)
        assert count == 1, heading
    return text


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
