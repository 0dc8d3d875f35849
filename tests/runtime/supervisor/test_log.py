import os
import re
import subprocess
import sys

import pytest

from inferd.runtime.supervisor.relay import REPEATS, Repeats
from inferd.sdk import Client, PluginError, Service, WorkerDied
from tests.support.rig import PLUGINS, config
from tests.support.served import serve, socket_folder, write_config

NOISY = """
import os
from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl

@plugin_interface_impl(name="noisy", version=1, api="1.0")
class Noisy(Plugin):
    def sync_process(self, request):
        for _ in range(10_000):
            print(os.urandom(99).hex())
            os.write(2, os.urandom(99).hex().encode() + b"\\n")
        return Response(b"done")
"""


@pytest.fixture
def unread(tmp_path):
    """A service whose output nobody has read, after 20,000 lines and a stack dump."""
    (tmp_path / "noisy.py").write_text(NOISY)
    engines = {"rig": {"hang_timeout": 0.5}, "noisy": {"plugin": "noisy"}}
    settings = config({"plugin_path": [PLUGINS, tmp_path]}, **engines)
    file = write_config(tmp_path / "inferd.toml", settings)
    with (
        socket_folder() as folder,
        serve(folder, file, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as supervisor,
        Client(folder) as client,
    ):
        with client.prepare("noisy") as noisy, noisy.process(b"", timeout=30) as result:
            assert bytes(result) == b"done"
        with client.prepare("rig") as session:
            with pytest.raises(WorkerDied, match="hung"):
                session.infer("misbehave", "deadlock")
            assert session.infer("echo", 1) == 1
        yield supervisor


def test_a_log_that_nobody_reads_stops_nothing(unread):
    unread.terminate()
    assert unread.wait(30) == 0


def test_a_reader_that_comes_back_learns_what_it_has_missed(unread):
    printed = 0
    while not (notice := re.search(rb"dropped (\d+) lines", line := unread.stderr.readline())):
        printed += len(line) == 199
    assert b"standard error was not read" in line
    assert 0 < printed < 10_000 <= printed + int(notice[1]) < 10_100


def test_repeated_messages_are_limited_and_counted(capfd):
    with Service(config=config(rig={})) as service, Client(service.dir) as client:
        session = client.prepare("rig")
        for _ in range(300):
            with pytest.raises(PluginError):
                session.infer("misbehave", "raise")
        with pytest.raises(WorkerDied):
            session.infer("misbehave", "kill")
    log = capfd.readouterr().err
    assert log.count("RuntimeError: told to fail") == REPEATS
    assert re.search(f"dropped {300 - REPEATS} more lines like: .*the plugin raised", log)
    assert "was killed by SIGKILL" in log


def test_a_line_in_pieces_passes_or_is_dropped_whole():
    repeats = Repeats()
    verdicts = [[repeats.passes(each) for each in (b"at %d" % n, b"rest\n")] for n in range(25)]
    assert verdicts == [[True, True]] * REPEATS + [[False, False]] * 5
    assert repeats.restart() == [(5, "at #")]
    assert repeats.passes(b"at 26\n")


def test_journald_gets_the_priorities_of_every_process(tmp_path):
    file = write_config(tmp_path / "inferd.toml", config(rig={}))
    with (tmp_path / "journal").open("w+") as journal, socket_folder() as folder:
        stream = os.fstat(journal.fileno())
        env = {**os.environ, "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        with (
            serve(folder, file, stderr=journal, env=env),
            Client(folder) as client,
            pytest.raises(PluginError),
        ):
            client.prepare("rig").infer("misbehave", "raise")
    starts = {line.split()[0] for line in (tmp_path / "journal").read_text().splitlines()}
    assert starts == {"<6>supervisor:", "<6>server:", "<3>worker"}


def test_it_runs_with_its_standard_descriptors_closed(tmp_path):
    file = write_config(tmp_path / "inferd.toml", config(rig={}))
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with socket_folder() as folder, serve(folder, file, prefix=closing), Client(folder) as client:
        assert client.prepare("rig").infer("echo", sys.maxsize) == sys.maxsize
