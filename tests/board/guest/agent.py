"""Runs the host's shell commands on the board. Each request and each answer is a line of JSON."""

import json
import subprocess
from pathlib import Path

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/opt/inferd/bin", "ORT_DISABLE_TELEMETRY": "1"}

(device,) = Path("/dev").glob("vport*")
with device.open("r+b", buffering=0) as port, open(port.fileno(), "w", closefd=False) as answers:
    print(json.dumps("ready"), file=answers, flush=True)
    for line in port:
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", json.loads(line)],
            cwd="/srv",
            env=ENVIRONMENT,
            capture_output=True,
            errors="replace",
        )
        print(json.dumps([done.returncode, done.stdout, done.stderr]), file=answers, flush=True)
