"""The power is cut at several moments of an update, and the board boots again."""

import zlib

from tests.board import cases, installing, machine
from tests.board.machine import PYTHON

# What the engine whose files come in memory may serve after each cut.
MOMENTS = {
    "a model half copied": {"old"},
    "one model of two stored": {"old"},
    "the record written": {"old"},
    "the record renamed": {"old", "new"},
    "acknowledged": {"new"},
}
ENGINES = {"from_disk": "/srv/delivered", "from_memory": "/run/delivered"}


def served(board, versions):
    answers = board.run(f"{PYTHON} answer.py {' '.join(ENGINES)}").split()
    return [versions[int(answer)] for answer in answers]


def test_each_boot_after_a_cut_serves_the_old_version_or_the_new():
    with installing.disks("power") as (folder, files):
        versions = {}
        for number in range(len(MOMENTS) + 1):
            answer = cases.write_sums(files / f"{number}.onnx", megabytes=2, seed=number)
            versions[zlib.crc32(answer)] = number
        tables = (cases.table(name, model=f"{at}/model.onnx") for name, at in ENGINES.items())
        (files / "inferd.toml").write_text("".join(tables))

    cut, old = None, None
    for number, moment in enumerate([*MOMENTS, None]):
        with machine.boot(folder) as board:
            if cut is None:
                for at in ENGINES.values():
                    board.run(f"mkdir {at}; cp 0.onnx {at}/model.onnx")
            now = served(board, versions)
            if cut is None:
                assert now == [0, 0]
            else:
                names = [{number: "new", was: "old"}[it] for was, it in zip(old, now, strict=True)]
                print(f"The next boot serves {dict(zip(ENGINES, names, strict=True))}.")
                board.run("test ! -s /var/lib/inferd/unsynced")  # so the page cache was lost
                assert names[1] in MOMENTS[cut]
                assert names[0] == "new" or names[1] == "old"
                stored = board.run("cd /var/lib/inferd/inferd-store; find versions objects -type f")
                assert all(name.endswith(".onnx") or "objects" in name for name in stored.split())
                assert stored.count(".onnx") == len(ENGINES)
            if moment:
                board.save_journal()
                board.run("sync")
                store = board.run(f"python3 update.py '{moment}' {number + 1}.onnx")
                board.cut_power()
                print(f"Cut at '{moment}', with this in the store:\n  {store}")
                cut, old = moment, now
