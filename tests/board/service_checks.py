"""The service under systemd, with a read-only root.

The checks share one boot, throughout which a Python daemon and a C daemon of another user call all
ten models.
"""

import json
from contextlib import contextmanager

import numpy as np
import pytest

from tests.board import cases, installing, machine
from tests.board.cases import ENGINES
from tests.board.machine import AS_CAMERA, PYTHON

DAEMONS = {"python": f"{PYTHON} /srv/daemon.py", "c": "/srv/daemon"}
# Further configurations, by the line that each adds to the ten engines.
VARIANTS = {"critical": 'importance = "critical"', "shared": 'process = "ten"'}


@pytest.fixture(scope="module")
def board(data):
    with installing.disks("service") as (folder, files):
        installing.compile_programs(files)
        config = cases.write(data, files, preload=True)
        (files / "inferd.toml").write_text(config)
        for name, line in VARIANTS.items():
            (files / f"{name}.toml").write_text(config.replace("preload =", f"{line}\npreload ="))
    with machine.boot(folder, mips=250) as board:  # which halves the work in the stress run
        board.run(f"{PYTHON} direct.py")
        for name, command in DAEMONS.items():
            board.start(name, f"{command} {' '.join(ENGINES)}")
        board.wait_for(lambda: all(map(board.lines, DAEMONS)))  # their sessions are open
        yield board


def calls(board, daemon):
    """The engine and the ending of each call so far."""
    return [tuple(line.split(" ", 1)) for line in board.lines(daemon)]


def memory_left(board, status, how):
    left, total, used = *map(board.meminfo, ("MemAvailable", "MemTotal")), status["memory"]
    print(
        f"{how}, inferd takes {used / 1e6:.0f} MB of {total / 1e6:.0f}; {left / 1e6:.0f} are left."
    )
    return left / total


@contextmanager
def answers_stay_right(board, tolerated=()):
    """Throughout the block, and then until every engine has answered both daemons again."""
    starts = {daemon: len(calls(board, daemon)) for daemon in DAEMONS}
    yield
    ends = {daemon: len(calls(board, daemon)) + 1 for daemon in DAEMONS}

    def have_all_answered(daemon):
        ended = calls(board, daemon)
        assert [c for c in ended[starts[daemon] :] if c[1] not in ("right", *tolerated)] == []
        return {(name, "right") for name in ENGINES} <= set(ended[ends[daemon] :])

    board.wait_for(lambda: all(map(have_all_answered, DAEMONS)))


@contextmanager
def others_are_unharmed(board):
    before = board.workers(*ENGINES)
    with answers_stay_right(board):
        yield
    assert board.workers(*ENGINES) == before


def test_the_board_is_as_small_as_promised(board):
    assert board.run("uname -m; nproc; ls /sys/class/net").split() == ["aarch64", "2", "lo"]
    assert board.meminfo("MemTotal") <= 512 * 2**20
    assert board.meminfo("SwapTotal") == 0
    assert "Read-only file system" in board.run("! touch /var/file 2>&1")


def test_ten_models_answer_both_daemons_and_leave_memory(board):
    with answers_stay_right(board):
        assert board.unit("NRestarts") == "0"
    assert memory_left(board, board.status(), "With ten workers") > 0.4


@pytest.mark.parametrize("name", cases.REFERENCED)
def test_the_expected_answers_are_near_the_reference_kernels(board, data, name):
    """The daemons compare with the board's own runtime, whose kernels round in their own way."""
    answer = np.array(board.run(f"od -An -v -td1 cases/{name}/expected").split(), int)
    np.testing.assert_allclose(answer, cases.reference(data, name)[1].ravel(), atol=8)


def test_a_user_outside_the_group_is_refused(board):
    stranger = "setpriv --reuid nobody --regid nogroup --clear-groups"
    assert "may not" in board.run(f"! {stranger} inferd status 2>&1")


def test_a_reload_swaps_one_model_and_fails_no_call(board):
    before = board.workers(*ENGINES)
    with answers_stay_right(board):
        board.run("echo >> cases/person/model.tflite; systemctl reload inferd")
    after = board.workers(*ENGINES)
    assert [name for name in ENGINES if after[name] != before[name]] == ["person"]
    board.run(f"{AS_CAMERA} inferd status")  # systemd has reset the folder's owner and mode


def test_a_reload_of_a_broken_model_fails_and_changes_nothing(board):
    with others_are_unharmed(board):
        board.run("cp cases/person/model.tflite saved; truncate -s 999 cases/person/model.tflite")
        try:
            board.run("! systemctl reload inferd")
        finally:
            board.run("cp saved cases/person/model.tflite")


def test_a_frame_in_a_dma_buf_is_read_in_place(board):
    with others_are_unharmed(board):
        board.run(f"{PYTHON} frames.py")


def test_a_slow_leak_is_replaced_before_any_call_fails(board):
    kills = board.kernel_kills()
    with others_are_unharmed(board):
        assert board.run(f"{AS_CAMERA} {PYTHON} leak.py drip 80") == "answered"  # 320 MB
    assert board.kernel_kills() == kills


def test_daemons_go_on_after_a_restart(board):
    """From here on the ten are critical. Any other idle engine gives way to a growing request."""
    before = board.unit("MainPID")
    with answers_stay_right(board, tolerated=["ServiceDead"]):
        board.run("cp critical.toml inferd.toml; systemctl restart inferd")
    assert board.unit("MainPID") != before


@pytest.mark.parametrize("kind", ["flood", "shared"])
def test_a_leak_within_one_request_fails_only_that(board, kind):
    with others_are_unharmed(board):
        assert board.run(f"{AS_CAMERA} {PYTHON} leak.py {kind} 1").startswith("WorkerDied")


def test_a_leak_in_a_plugins_child_fails_only_its_request(board):
    """The server kills the worker, unless the kernel is first to kill the child."""
    with others_are_unharmed(board):
        assert "SIGKILL" in board.run(f"{AS_CAMERA} {PYTHON} leak.py child 1")


def test_the_kernel_kills_only_the_process_that_took_the_memory(board):
    kills = board.kernel_kills()
    with others_are_unharmed(board):
        assert "SIGKILL" in board.run(f"{AS_CAMERA} {PYTHON} leak.py unmarked 1")
    assert board.kernel_kills() == kills + 1


def test_the_watchdog_replaces_a_frozen_supervisor(board):
    before = board.unit("MainPID")
    with answers_stay_right(board, tolerated=["ServiceDead"]):
        board.run(f"kill -STOP {before}")
        board.wait_for(lambda: board.unit("MainPID") not in ("0", before))
        board.wait_for(lambda: board.unit("ActiveState") == "active")
    assert board.run("journalctl -u inferd").count("Watchdog timeout") == 1


def test_ten_models_in_one_worker_answer_both_daemons_and_leave_more_memory(board):
    with answers_stay_right(board, tolerated=["ServiceDead"]):
        board.run("cp shared.toml inferd.toml; systemctl restart inferd")
    engines = (status := board.status())["engines"]
    pids = [worker["pid"] for name in ENGINES for worker in engines[name]["workers"]]
    assert pids == pids[:1] * len(ENGINES)
    assert memory_left(board, status, "With one worker") > 0.55


def test_a_short_stress_run_passes(board):
    """It has a private service, so the resident one makes room. This check must be the last."""
    board.run(f"systemctl stop {' '.join(DAEMONS)} inferd")
    assert board.unit("Result") == "success"
    options = "--chaos --clients 2 --duration 120 --interval 6 --timeout 200 --json"
    verdict = json.loads(board.run(f"{AS_CAMERA} inferd stress {options}"))
    assert verdict["verdict"] == "pass"
    assert verdict["kills"] > 0
    assert verdict["endings"]["right"] > 0
