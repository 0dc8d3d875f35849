"""The emulated board: two Cortex-A53 cores, 512 MB and no network."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

PATIENCE = 3600  # seconds for one command, of which pip's are by far the slowest


class Board:
    def __init__(self, agent):
        self._agent = agent
        assert self._receive() == "ready"

    def run(self, script):
        """The output of shell commands that must succeed. They run as root, in /srv."""
        print(json.dumps(script), file=self._agent, flush=True)
        code, output, errors = self._receive()
        assert code == 0, f"{script}\nexited {code}:\n{output}{errors}"
        return output.strip()

    def wait_for(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "the board did not get there in time"
            time.sleep(1)
        return result

    def _receive(self):
        line = self._agent.readline()
        assert line, "the board has gone down; see its console.log"
        return json.loads(line)


@contextmanager
def boot(folder, *, writable):
    """Starts `kernel` from the folder, with `root.img` as / and `data.img` as /srv."""
    ours, theirs = socket.socketpair()
    mode, read_only = ("rw", "off") if writable else ("ro", "on")
    options = f"""
        -machine virt -cpu cortex-a53 -smp 2 -m 512 -nodefaults -nic none -display none -no-reboot
        -serial file:console.log -kernel kernel
        -drive if=none,id=root,file=root.img,format=raw,cache=unsafe,readonly={read_only}
        -device nvme,drive=root,serial=root
        -drive if=virtio,file=data.img,format=raw,cache=unsafe
        -chardev socket,id=agent,fd={theirs.fileno()}
        -device virtio-serial-pci -device virtserialport,chardev=agent
    """.split()
    line = f"root=/dev/nvme0n1 rootwait {mode} panic=-1 quiet systemd.unit=multi-user.target"
    command = ["nice", "-n", "5", "qemu-system-aarch64", *options, "-append", line]
    with theirs:
        qemu = subprocess.Popen(command, cwd=folder, pass_fds=[theirs.fileno()])
    ours.settimeout(PATIENCE)
    with qemu, ours, ours.makefile("rw") as agent:
        try:
            board = Board(agent)
            yield board
            if writable:
                board.run("sync; mount -o remount,ro /")
        finally:
            qemu.kill()
