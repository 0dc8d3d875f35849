"""More models than the board can hold, with the default settings for memory."""

import json
import shutil

from tests.board import cases, installing, machine
from tests.board.machine import PYTHON

LARGE = [f"large{number}" for number in range(8)]
MEGABYTES = 64  # of each, so their weights alone are more than the board has


def write(data, files):
    config = cases.write(data, files, preload=False)
    for seed, name in enumerate(LARGE):
        config += cases.write_large(files, name, MEGABYTES, seed)
    (files / "wake").mkdir()
    for path in (data / "public/voice").glob("okay_nabu*"):
        shutil.copy(path, files / "wake")
    wake = {"plugin": "keyword-spotting", "model": "/srv/wake/okay_nabu.json"}
    (files / "inferd.toml").write_text(config + cases.table("nabu", **wake, importance="critical"))


def test_models_take_turns_while_a_critical_wake_word_misses_nothing(data):
    with installing.disks("memory") as (folder, files):
        write(data, files)
    engines = [*cases.ENGINES, *LARGE]
    with machine.boot(folder) as board:
        assert len(LARGE) * MEGABYTES * 2**20 > board.meminfo("MemTotal")
        board.run(f"{PYTHON} direct.py")
        board.start("listener", f"{PYTHON} /srv/listen.py")
        board.wait_for(lambda: board.lines("listener"))
        listening = board.workers("nabu")

        board.start("caller", f"{PYTHON} /srv/daemon.py {' '.join(engines)}")
        board.wait_for(lambda: len(board.lines("caller")) >= len(engines))
        calls, played = board.lines("caller"), len(board.lines("listener"))
        board.run("systemctl stop caller")
        board.wait_for(lambda: len(board.lines("listener")) > played)

        words, delays = zip(*map(json.loads, board.lines("listener")), strict=True)
        unloads = board.run("journalctl -u inferd -o cat").count("was unloaded")
        print(
            f"{len(calls)} calls of {len(engines)} models; the log has {unloads} unloads. The wake "
            f"word was said {len(words)} times, and fell {max(delays):.1f} s behind at most."
        )
        assert [call for call in calls if not call.endswith(" right")] == []
        assert words == (["Okay Nabu"],) * len(words)
        assert board.workers("nabu") == listening
        assert board.kernel_kills() == 0
        assert board.unit("NRestarts") == "0"
        status = board.status()
        assert status["budget"]["set_by"] == "the machine"
        assert "idle" in {status["engines"][name]["state"] for name in LARGE}
        assert {each["restarts"] for each in status["engines"].values()} == {0}
