"""The C client's round trip beside the Python client's, on the lane of one worker."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psutil

import inferd.sdk
from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, Times, skip, take_turns

SOURCE = Path(inferd.sdk.__file__).parent / "c"
SIZE, EACH = 150_000, 250
WARM_UP = 1 + EACH // 10  # as in `take_turns`


def measure(settings: Settings) -> Iterator[Figure]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="inferd-bench-"))
        if trouble := _build(folder):
            skip("c_client", f"it needs cmake, pkg-config, a C compiler and msgpack-c: {trouble}")
            return
        service = stack.enter_context(Service(config={"engines": {"probe": {"plugin": "probe"}}}))
        client = stack.enter_context(Client(service.dir))
        session = stack.enter_context(client.prepare("probe", channel="lane"))
        data = stack.enter_context(client.alloc(SIZE))
        command = [f"{folder}/aie_round_trip", str(service.dir), "probe", str(SIZE)]
        program = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        assert program.stdout is not None
        python, c = Times(), Times()
        for _ in range(settings.count(40)):
            python += take_turns({"": lambda: session.process(data).free()}, 1, EACH)[""]
            print(WARM_UP + EACH, file=program.stdin, flush=True)
            c.extend(map(float, program.stdout.readline().split()[WARM_UP:]))
        yield c.figure("C client, back to back", ("the Python lane", python))
        resident = psutil.Process(program.pid).memory_info().rss
        yield Figure("C client, resident memory", resident / 1e6, "MB")


def _build(folder: str) -> str | None:
    """Build the program, or say what of the toolchain is missing."""
    try:
        setup = subprocess.run(
            ["cmake", "-S", SOURCE, "-B", folder], capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        return "there is no cmake"
    if setup.returncode:
        return " ".join(setup.stderr.split())[:200]
    build = ["cmake", "--build", folder, "--target", "aie_round_trip"]
    subprocess.run(build, stdout=subprocess.DEVNULL, check=True)
    return None
