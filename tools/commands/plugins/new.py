"""`inferd plugins new`."""

import re
import zlib
from importlib.resources import files
from pathlib import Path
from string import Template

import click

from inferd.runtime.loader import sources
from inferd.runtime.loader.sources import ALGORITHM, KINDS, entry_name
from inferd.sdk import InvalidInput
from inferd.sdk.plugin import API_VERSION
from inferd.tools.commands.common.output import naming, write_files

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
MAX_NAME = 48


@click.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(KINDS), default=ALGORITHM, show_default=True)
@click.option("--language", type=click.Choice(["python", "c"]), default="python", show_default=True)
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="The new folder [default: NAME]."
)
def command(name: str, kind: str, language: str, output: Path | None) -> None:
    """Write a working, installable plugin with a test."""
    _check_name(name, kind)
    if language == "c" and kind != ALGORITHM:
        raise InvalidInput(f"only algorithms can be written in C; a {kind} plugin is Python")
    folder = output or Path(name)
    contents = render(name, kind, language)
    with naming(folder):
        if folder.exists() and any(folder.iterdir()):
            raise InvalidInput(f"{folder} is not empty; name another folder with --output")
        write_files({folder / file: text.encode() for file, text in contents.items()})
    click.echo(f"Wrote {', '.join(contents)} to {folder}. In that folder, run:\n")
    if language == "c":
        click.echo("  cmake -B build\n  cmake --build build\n  pytest")
        click.echo("  inferd plugins --config inferd.toml")
    else:
        click.echo("  pip install --editable '.[test]'\n  pytest\n  inferd plugins")
    if kind == ALGORITHM:
        click.echo(f"  inferd plugins check {name} --config inferd.toml")


def render(name: str, kind: str, language: str) -> dict[str, str]:
    """Each file of the kind's folder, and of the one that all kinds share. C has its own."""
    words = re.split("[-_]", name)
    module = "_".join(["inferd", *words]).lower()
    kinds = [kind, "backend"] if kind == "framework" else [kind]  # a format needs one to run it
    values = {
        "name": name,
        "kind": kind,
        "module": module,
        "project": module.replace("_", "-"),
        "Class": "".join(word.capitalize() for word in words) + kind.capitalize(),
        "api": API_VERSION,
        "sdk": re.sub(r'([\\"$])', r"\\\1", str(files("inferd.sdk") / "c")),  # quoted for CMake
        "algorithm_type": 1000 + zlib.crc32(name.encode()) % 9000,
        "entry_points": "\n".join(f'"{entry_name(each, name)}" = "{module}"' for each in kinds),
    }
    root = files(__package__) / "templates"
    parts = ["c"] if language == "c" else [kind, "shared"]
    templates = [each for part in parts for each in (root / part).iterdir()]
    return {
        each.name.removesuffix(".in").replace("MODULE", module): Template(
            each.read_text("utf-8")
        ).substitute(values)
        for each in sorted(templates, key=lambda each: each.name)
    }


def _check_name(name: str, kind: str) -> None:
    if len(name) > MAX_NAME or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"the name {name!r} must start with a letter and have at most {MAX_NAME} letters and "
            "digits, with single hyphens or underscores between them"
        )
    if kind == "framework" and not name.islower():
        raise InvalidInput("a framework is named after its files' ending, in lower case")
    if any(each.built_in and (kind, name) in each.claims for each in sources.installed()):
        raise InvalidInput(f"inferd has a built-in {kind} plugin named {name!r}")
