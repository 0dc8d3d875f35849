"""Print the package's copyright file: every library that it bundles, and where its licences are.

The arguments are the folder of the libraries, that folder's path on the board, and the files that
pin versions. A library that is not pinned, or that says nothing of its licence, ends the build.
"""

import re
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path

LICENCE = re.compile(r"(licen[cs]e|copying|notice|thirdpartynotices)(?!.*\.py$)", re.IGNORECASE)


def normal(pin: str) -> str:
    """Spell NAME==VERSION as every tool does, whichever way the wheel or the user has."""
    name, _, version = pin.partition("==")
    return f"{re.sub(r'[-_.]+', '-', name).lower()}=={version}"


def licences_of(library: Distribution, installed_as: str) -> list[str]:
    """List its licence files or, if the wheel has none, the licence that its metadata names."""
    files = [
        f"{installed_as}/{file}"
        for file in library.files or ()
        if LICENCE.match(file.name) or ".dist-info/licenses/" in str(file)
    ]
    named = [
        f"The wheel has no licence file. Its metadata says: {text}"
        for field in ("License-Expression", "License")
        for text in library.metadata.get_all(field, ())
        if text not in ("", "UNKNOWN")
    ]
    return sorted(files) or named


def main(folder: str, installed_as: str, *pin_files: str) -> None:
    pins = {normal(word) for file in pin_files for word in Path(file).read_text().split()}
    libraries = {normal(f"{x.name}=={x.version}"): x for x in distributions(path=[folder])}
    problems = []
    print("This package bundles the following libraries, each under its own licences.")
    for pin, library in sorted(libraries.items()):
        if library.name == "inferd":
            continue
        licences = licences_of(library, installed_as)
        print(f"\n{pin}", *licences, sep="\n  ")
        if pin not in pins:
            problems.append(f"{pin} is not pinned: add it to REQUIREMENTS, or run `make pins`")
        if not licences:
            problems.append(f"{pin} neither carries nor names a licence, so it cannot be bundled")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main(*sys.argv[1:])
