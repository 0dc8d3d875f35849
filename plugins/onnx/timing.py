"""Operators' times from ONNX Runtime's profiler, which writes them to a file as trace events."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from inferd.sdk.kinds import OperatorTime, Profile

#: What runs a session, and what ends its profiling and returns the name of the file.
Started = tuple[Callable[[], object], Callable[[], str]]

_MOST_RUNS, _SECONDS = 9, 0.5
_METHOD = (
    "ONNX Runtime's profiler, in a second session with the same settings. "
    "Operators appear as the runtime has fused them."
)


def profile(start: Callable[[Mapping[str, str | bool]], Started]) -> Profile:
    """`start` opens a session with further options."""
    with tempfile.TemporaryDirectory(prefix="inferd-profile-") as folder:
        run, end = start({"enable_profiling": True, "profile_file_prefix": f"{folder}/run"})
        run()  # which allocates, and does not count
        until = time.monotonic() + _SECONDS
        for _ in range(_MOST_RUNS):
            run()
            if time.monotonic() > until:
                break
        text = Path(end()).read_text(encoding="utf-8", errors="replace")
    _, *runs = _runs(json.loads(text, strict=False))
    times = [OperatorTime(*node, min(each[node] for each in runs) / 1e6) for node in runs[0]]
    return Profile(_METHOD, times)


def _runs(events: Iterable[dict[str, Any]]) -> Iterator[Counter[tuple[str, str]]]:
    """Microseconds by name and operator. A loop or a branch counts without the nodes inside it.

    An event is written when it ends, so it follows those that it contains.
    """
    times: Counter[tuple[str, str]] = Counter()
    outermost: list[dict[str, Any]] = []
    for event in events:
        if event["name"] == "model_run":
            yield times
            times, outermost = Counter(), []
        elif event["name"].endswith("_kernel_time"):
            operator, own = event["args"]["op_name"], event["dur"]
            nests = operator in ("If", "Loop", "Scan")
            while nests and outermost and outermost[-1]["ts"] >= event["ts"]:
                own -= outermost.pop()["dur"]
            outermost.append(event)
            times[event["name"].removesuffix("_kernel_time"), operator] += max(own, 0)
