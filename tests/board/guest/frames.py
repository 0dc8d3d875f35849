"""Sends frames in a real DMA-BUF, from Python and from C."""

import fcntl
import mmap
import os
import struct
import subprocess
import time
import zlib
from pathlib import Path

import numpy as np

from inferd.sdk import Client

UDMABUF_CREATE = 0x40187542  # _IOW('u', 0x42, struct udmabuf_create)


def export(size):
    """A DMA-BUF, and the memory behind it for the camera's side to write."""
    memfd = os.memfd_create("camera", os.MFD_ALLOW_SEALING)
    os.ftruncate(memfd, size)
    fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    with Path("/dev/udmabuf").open("r+b", buffering=0) as device:
        fd = fcntl.ioctl(device, UDMABUF_CREATE, bytearray(struct.pack("IIQQ", memfd, 0, 0, size)))
    return fd, mmap.mmap(memfd, size)


def is_mapped_by(engine):
    (worker,) = client.status()["engines"][engine]["workers"]
    return "/dmabuf:" in Path(f"/proc/{worker['pid']}/maps").read_text()


def wait_until_unmapped(engine):
    deadline = time.monotonic() + 60
    while is_mapped_by(engine):
        assert time.monotonic() < deadline, f"{engine} still holds the camera's buffer"
        time.sleep(0.2)


picture = np.load("/srv/cases/person/input.npy")
expected = Path("/srv/cases/person/expected").read_bytes()
fd, camera = export(-(-picture.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE)

with Client(timeout=300) as client:
    for channel in ("zmq", "lane"):
        with client.prepare("person", channel=channel) as session, client.attach(fd) as frame:
            pixels = frame.view(0, picture.nbytes).array(picture.dtype, picture.shape)
            camera[:] = bytes(len(camera))
            assert session.infer(pixels).tobytes() != expected
            camera[: picture.nbytes] = picture.tobytes()
            assert session.infer(pixels).tobytes() == expected
            assert is_mapped_by("person")
            del pixels
        wait_until_unmapped("person")

    with subprocess.Popen(["/srv/frame"], stdin=fd, stdout=subprocess.PIPE) as sender:
        try:
            assert int(sender.stdout.readline()) == zlib.crc32(camera)
            assert is_mapped_by("probe")
        finally:
            sender.kill()
    wait_until_unmapped("probe")
