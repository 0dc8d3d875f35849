"""What the import contracts in pyproject.toml cannot say."""

import ast
import configparser

from tests.support import ROOT

LAYERS = ("ipc", "sdk", "runtime", "plugins", "tools")


def imports_of(layer):
    """Each file, with the parts after `inferd` of each name that it imports."""
    for path in (ROOT / layer).rglob("*.py"):
        if "templates" in path.parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    top, *parts = *prefix, *alias.name.split(".")
                    if top == "inferd":
                        yield str(path.relative_to(ROOT)), parts


def test_built_in_plugins_use_only_the_public_sdk():
    found = list(imports_of("plugins"))
    assert {parts[0] for _, parts in found} == {"sdk", "plugins"}
    of_sdk = [each for each in found if each[1][0] == "sdk"]
    assert [each for each in of_sdk if any(part.startswith("_") for part in each[1])] == []


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    marks = [path for layer in LAYERS for path in (ROOT / layer).rglob("__init__.py")]
    folders = [path.parent.relative_to(ROOT).parts for path in marks]
    packages = {".".join(("inferd", *parts)) for parts in folders if "templates" not in parts}
    assert set(setup["options"]["packages"].split()) == packages
