"""The emulated board: two Cortex-A53 cores, 512 MB and no network."""

import json
import math
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

PATIENCE = 1800  # seconds for one command
PYTHON = "/opt/inferd/bin/python"
AS_CAMERA = "setpriv --reuid camera --regid users --init-groups"


class Board:
    def __init__(self, qemu, agent, folder):
        self._qemu, self._agent, self._folder = qemu, agent, folder
        assert self._receive() == "ready"

    def run(self, script):
        """The output of shell commands that must succeed. They run as root, in /srv."""
        print(json.dumps(script), file=self._agent, flush=True)
        code, output, errors = self._receive()
        assert code == 0, f"{script}\nexited {code}:\n{output}{errors}"
        return output.strip()

    def wait_for(self, condition, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "the board did not get there in time"
            time.sleep(3)
        return result

    def start(self, name, command):
        """Run a daemon as the user `camera`."""
        log = f"-p StandardOutput=append:/srv/{name}.log"
        self.run(f"touch {name}.log; systemd-run -u {name} --uid camera {log} {command}")

    def lines(self, daemon):
        """What a daemon has printed so far. It must still be running."""
        running = f"test -d /sys/fs/cgroup/system.slice/{daemon}.service"
        return self.run(f'{running}; echo "$(<{daemon}.log)"').splitlines()  # starts no program

    def status(self):
        return json.loads(self.run("inferd status --json"))

    def workers(self, *names):
        """The pids of engines that run apart, as `top` has them. `status` is far slower."""
        titles = self.run("grep -sH ^inferd: /proc/[0-9]*/comm || true")  # a process may end
        pids = {name: re.findall(rf"(?m)(\d+)/comm:inferd:{name[:8]}$", titles) for name in names}
        assert all(pids.values()), titles
        return pids

    def unit(self, name):
        return self.run(f"systemctl show --value -p {name} inferd")

    def meminfo(self, name):
        return 1024 * int(self.run(f"grep {name}: /proc/meminfo").split()[1])

    def kernel_kills(self):
        return int(self.run("grep oom_kill /proc/vmstat").split()[1])

    def save_journal(self):
        with (self._folder / "journal.log").open("a") as log:
            print(self.run("journalctl -b -o short-monotonic"), file=log)

    def cut_power(self):
        """The disks keep what the board's kernel has sent them, and nothing from its memory."""
        self._qemu.kill()
        self._qemu.wait()

    def _receive(self):
        line = self._agent.readline()
        assert line, "the board has gone down; see its console.log"
        return json.loads(line)


@contextmanager
def boot(folder, *, writable=False, mips=500):
    """Starts a board whose disks are in the folder. `data.img` is /srv.

    A read-only root comes with `state.img`, which `guest/boot.sh` mounts for the store. The
    board's clock counts instructions, `mips` million to a second, so a busy host trips no timeout.
    """
    ours, theirs = socket.socketpair()
    mode, read_only = ("rw", "off") if writable else ("ro", "on")
    options = f"""
        -machine virt -cpu cortex-a53 -smp 2 -m 512 -nodefaults -nic none -display none -no-reboot
        -icount shift={round(math.log2(1000 / mips))} -serial file:console.log -kernel ../kernel
        -drive if=none,id=root,file=root.img,format=raw,cache=unsafe,readonly={read_only}
        -device nvme,drive=root,serial=root
        -drive if=virtio,file=data.img,format=raw,cache=unsafe
        {"" if writable else "-drive if=virtio,file=state.img,format=raw,cache=unsafe"}
        -chardev socket,id=agent,fd={theirs.fileno()}
        -device virtio-serial-pci -device virtserialport,chardev=agent
    """.split()
    line = f"root=/dev/nvme0n1 rootwait {mode} panic=-1 quiet systemd.unit=multi-user.target"
    line += " kpti=0"  # or the emulator would forget its page tables at each system call
    with theirs:
        command = ["qemu-system-aarch64", *options, "-append", line]
        qemu = subprocess.Popen(command, cwd=folder, pass_fds=[theirs.fileno()])
    ours.settimeout(PATIENCE)
    with qemu, ours, ours.makefile("rw") as agent:
        try:
            board = Board(qemu, agent, folder)
            try:
                board.run("systemctl is-system-running --wait")
                yield board
                if writable:
                    board.run("sync; mount -o remount,ro /")
            finally:
                if qemu.poll() is None:
                    with suppress(OSError):  # a board that hangs has failed a check already
                        board.save_journal()
        finally:
            qemu.kill()
