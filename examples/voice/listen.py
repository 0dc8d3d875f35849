"""Says when speech begins, and when it holds the wake word.

arecord -q -t raw -f S16_LE -r 16000 -c 1 | python listen.py
"""

import sys
from pathlib import Path

import numpy as np

from inferd.sdk import Client, Service, StateLost, WorkerDied

CHUNK = 1280  # samples: 80 ms


def main() -> None:
    with (
        Service(config=Path(__file__).with_name("inferd.toml")) as service,
        Client(service.dir) as client,
        client.prepare("voice") as session,
    ):
        seconds, before = 0.0, set[str]()
        while len(pcm := sys.stdin.buffer.read(2 * CHUNK)) == 2 * CHUNK:
            seconds += CHUNK / 16_000
            try:
                scores = session.infer_named(np.frombuffer(pcm, "<i2"))
            except (WorkerDied, StateLost) as error:
                print(f"lost some audio: {error}", file=sys.stderr)
                continue
            now = {name for name, score in scores.items() if score > 0.5}
            for name in sorted(now - before):
                print(f"{seconds:7.2f} s  {name}", flush=True)
            before = now


if __name__ == "__main__":
    main()
