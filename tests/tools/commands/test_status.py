import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from rich.console import Console

from inferd.sdk import Client, LoadFailed, PluginError, Service
from inferd.tools.cli import COMMANDS
from inferd.tools.commands.status import duration, render
from tests.support import inferd, worker_pid
from tests.support.rig import config


@pytest.fixture
def service():
    with Service(config=config(rig={}, broken={"plugin": "absent"})) as service:
        yield service


def test_it_shows_engines_errors_and_who_holds_memory(service):
    with Client(service.dir) as client, client.prepare("rig") as session, client.alloc(70_000):
        with pytest.raises(PluginError):
            session.infer("[red]\x1b[2J")
        text = inferd("status", "--dir", service.dir)
        report = json.loads(inferd("--dir", service.dir, "status", "--json").stdout)
        pid = worker_pid(client, "rig")
    assert text.returncode == 0
    rows = [line.split() for line in text.stdout.splitlines()]
    assert ["rig", "ready", "rig,", "cpu", str(pid), "1", "1"] in [row[:7] for row in rows]
    assert [str(os.getpid()), str(os.getuid()), "1", "1", "70.0"] in [row[:5] for row in rows]
    assert re.search(r"\nrig .* [\d.]+ MB +[\d.]+ m?s", text.stdout)
    assert r"[red]\x1b[2J" in text.stdout
    assert report["supervisor"]["pid"] == service.pid
    assert (report["buffers"]["live"], report["buffers"]["bytes"]) == (1, 70_000)


def test_times_are_never_shown_with_an_exponent():
    shown = list(map(duration, (9e-8, 0.0001234, 0.9994, 0.9996, 1.48, 999.6, 86400)))
    assert shown == ["0 ms", "0.123 ms", "999 ms", "1 s", "1.48 s", "1,000 s", "86,400 s"]


def test_the_exit_code_is_a_health_check(service):
    with Client(service.dir) as client, pytest.raises(LoadFailed):
        client.prepare("broken")
    sick = inferd("status", "--dir", service.dir)
    assert (sick.returncode, "'absent'" in sick.stdout) == (3, True)
    service.close()
    gone = inferd("status", "--dir", service.dir)
    assert (gone.returncode, f"no inferd service in {service.dir}" in gone.stderr) == (1, True)


def test_watch_shows_rates_until_interrupted(service):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "inferd.tools", "status", "--watch", "--dir", service.dir]
    command = ["env", "--default-signal=INT", *command]  # a background job inherits it as ignored
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "160"}
    with (
        subprocess.Popen(command, stdout=theirs, env=env) as watch,
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        seen = b""
        while b"req/s" not in seen:
            seen += screen.read(4096)
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 0


def test_a_narrow_screen_drops_columns_and_cuts_no_name(service):
    with Client(service.dir) as client:
        status = client.status()
    status["engines"]["front_door_person_detector"] = status["engines"].popitem()[1]
    console = Console(width=80, record=True)
    console.print(render(status, 80))
    shown = console.export_text()
    assert "front_door_person_detector" in shown
    assert ("restarts" in shown, "workers" in shown, "…" in shown) == (True, False, False)


def test_help_lists_every_command():
    listed = inferd("--help").stdout.partition("Commands:")[2]
    assert [line.split()[0] for line in listed.strip().splitlines()] == list(COMMANDS)
