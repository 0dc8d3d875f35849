"""The C compiler as a jit plugin. Like make, it takes CC, CFLAGS, LDFLAGS and AR from outside."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferd.plugins.runtimes import one_line
from inferd.sdk import InvalidInput, LoadFailed
from inferd.sdk.kinds import Files, Jit, register_jit

_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # no folder, and nothing that reads as an option


@register_jit(name="cc", api="1.0")
class CCompiler(Jit):
    """Takes .c files and headers. The setting `output` names the library: NAME.a or NAME.so."""

    def compile(self, sources: Files, settings: Mapping[str, Any]) -> Files:
        output = str(settings.get("output", ""))
        if set(settings) != {"output"} or not output.endswith((".a", ".so")):
            raise InvalidInput("the C compiler has one setting, `output`, which ends in .a or .so")
        for name in (*sources, output):
            if not _FILE_NAME.fullmatch(name):
                raise InvalidInput(f"{name!r} is not a plain file name")
        with tempfile.TemporaryDirectory(prefix="inferd-cc-") as temporary:
            # The tools run where the user is, so that relative paths in CC and CFLAGS hold.
            folder = Path(temporary)
            for name, text in sources.items():
                (folder / name).write_bytes(text)
            units = [folder / name for name in sources if name.endswith(".c")]
            flags = [f"-ffile-prefix-map={folder}=.", *_words("CFLAGS")]
            if output.endswith(".so"):
                link = ["-shared", "-fPIC", f"-Wl,-soname,{output}", *_words("LDFLAGS")]
                _run("CC", "cc", *flags, *units, *link, "-o", folder / output)
            else:
                for unit in units:
                    _run("CC", "cc", *flags, "-c", unit, "-o", unit.with_suffix(".o"))
                _run("AR", "ar", "rcs", folder / output, *(u.with_suffix(".o") for u in units))
            try:
                return {output: (folder / output).read_bytes()}
            except FileNotFoundError:
                raise LoadFailed(f"the tools that CC and AR name wrote no {output}") from None


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise InvalidInput(f"{variable}: {error}") from None


def _run(variable: str, default: str, *arguments: str | Path) -> None:
    tool = _words(variable) or [default]
    try:
        done = subprocess.run(
            [*tool, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        problem = f"cannot run {tool[0]}: {error.strerror}"
        raise LoadFailed(f"{problem}; install it, or name another in {variable}") from None
    if done.returncode:
        words = one_line(done.stderr[:2000].decode(errors="replace"))
        raise InvalidInput(f"{tool[0]} failed with status {done.returncode}: {words}")
