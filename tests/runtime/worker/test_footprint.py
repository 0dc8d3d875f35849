"""What a worker does not keep in memory."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import numpy_helper, save

from inferd.sdk import Client, Service
from tests.support import onnx, wait_until, worker_pid

SIZE = 512  # of a square matrix of 1 MiB


def cached_pages(path):
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        flags = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), flags) == 0
    return sum(each & 1 for each in flags)


def test_a_stored_file_takes_no_memory_once_its_weights_are_repacked_or_unloaded(tmp_path):
    model = onnx.build(f"m (float[1, {SIZE}] x) => (float[1, {SIZE}] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(SIZE, dtype="f"), "w"))
    save(model, tmp_path / "m.onnx")
    x = np.arange(SIZE, dtype="f")[None]
    with Service(tmp_path / "m.onnx") as service, Client(service.dir) as client:
        with client.prepare("m") as session:
            assert (session.infer(x) == x).all()
            mappings = psutil.Process(worker_pid(client, "m")).memory_maps()
        (stored,) = (each for each in mappings if each.path.endswith("/m.onnx"))
        assert stored.rss < stored.size / 4
        assert not [each.path for each in mappings if "_hashlib" in each.path]
        if client.status()["engines"]["m"]["sealed"]:
            pytest.skip("the store is in memory")
        assert cached_pages(stored.path)
        client.unload("m")
        wait_until(lambda: not cached_pages(stored.path))
