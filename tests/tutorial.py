"""Follows docs/tutorial.md in one shell, from a copy of the source and with an empty home folder.

It installs and downloads packages, so `make test-tutorial` runs it and `make test` does not. A
block of `sh` is typed, a block after "Save this as `NAME`:" is saved, and the lines of a block of
`text` must appear in the terminal.
"""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import ROOT

BLOCK = re.compile(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.M)
NUMBER = re.compile(r"\d+")
DONE = "(the commands have ended)"


class Terminal:
    def __init__(self, shell, screen):
        self.shell, self.screen, self.start = shell, screen, 0

    def type(self, commands):
        self.start = len(self.screen.read_text())
        self.shell.stdin.write(f"{{\n{commands}}} </dev/null\necho '{DONE}'\n")
        self.shell.stdin.flush()
        self.expect([DONE], patience=600)

    def expect(self, lines, patience=30):
        """Wait until these lines have appeared, in order, since the last commands were typed."""
        give_up = time.monotonic() + patience
        while True:
            shown = iter(self.screen.read_text()[self.start :].splitlines())
            if all(any(alike(line, each) for each in shown) for line in lines):
                return
            going = self.shell.poll() is None and time.monotonic() < give_up
            assert going, f"expected {lines}, and the terminal shows:\n{self.screen.read_text()}"
            time.sleep(0.05)

    def save(self, name, text):
        Path(f"/proc/{self.shell.pid}/cwd", name).write_text(text)


def alike(one, other):
    """Another processor's rounding may move a box by a pixel or two."""
    numbers = zip(NUMBER.findall(one), NUMBER.findall(other), strict=True)
    same_words = NUMBER.sub("0", one) == NUMBER.sub("0", other)
    return same_words and all(abs(int(a) - int(b)) <= 2 for a, b in numbers)


@pytest.fixture
def terminal(tmp_path):
    source, screen = tmp_path / "source", tmp_path / "screen"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    with (
        screen.open("a") as output,
        subprocess.Popen(
            ["bash", "-e", "-o", "pipefail"],
            cwd=source,
            env={**os.environ, "HOME": str(tmp_path), "TMPDIR": str(tmp_path)},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,
        ) as shell,
    ):
        yield Terminal(shell, screen)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.timeout(1200)
def test_the_tutorial_works_to_its_end(terminal):
    for name, language, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if name:
            terminal.save(name, text)
        elif language == "sh":
            terminal.type(text)
        else:
            assert language == "text", f"the reader is not told what to do with:\n{text}"
            terminal.expect(text.splitlines())
    print(shown := terminal.screen.read_text())
    assert "far:" in shown and "Traceback" not in shown
