"""A limit on the size of files stands in for a full disk."""

import os
import resource
import signal
import stat
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from inferd.sdk import InvalidInput
from inferd.tools.cli import main
from inferd.tools.commands import npu
from inferd.tools.commands.common.output import whole, write_files
from inferd.tools.commands.stress.report import plot
from inferd.tools.commands.stress.usage import History
from tests.plugins.ethosu.compiler.models import chain


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or an import would leave a cut file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_full_disk_leaves_the_earlier_build(tmp_path, monkeypatch):
    """The limit would hit shared memory too, so it begins when the compilation has ended."""
    model, output = chain(tmp_path / "net.tflite"), tmp_path / "out.tflite"
    output.write_bytes(b"good")
    before, compile_model = contents(tmp_path), npu.compile_model
    arguments = ["npu", "compile", str(model), "--accelerator=ethos-u65-256", f"-o{output}"]

    def compile_and_fill(*given, **named):
        done = compile_model(*given, **named)
        stack.enter_context(room_for(1000))
        return done

    monkeypatch.setattr(npu, "compile_model", compile_and_fill)
    with ExitStack() as stack:
        result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert f"cannot write {output}" in result.output
    assert contents(tmp_path) == before


@pytest.mark.parametrize("sizes", [(10, 200), (200, 10)])
def test_files_that_belong_together_change_together(tmp_path, sizes):
    write_files({tmp_path / "a": b"a", tmp_path / "b": b"b"})
    large = "ab"[sizes.index(200)]
    with pytest.raises(InvalidInput, match=f"cannot write .*/{large}: "), room_for(100):
        write_files({tmp_path / "a": bytes(sizes[0]), tmp_path / "b": bytes(sizes[1])})
    assert contents(tmp_path) == {"a": b"a", "b": b"b"}


def test_numpy_does_not_hide_a_full_disk(tmp_path):
    with pytest.raises(InvalidInput), room_for(1000), whole(tmp_path / "a.npy") as file:
        np.save(file, np.zeros(200))
    assert not contents(tmp_path)


def test_a_full_disk_leaves_the_earlier_plot(tmp_path):
    result, path = mock.Mock(history=History()), tmp_path / "plot.svg"
    plot(result, path)
    before = contents(tmp_path)
    with pytest.raises(InvalidInput, match="cannot write"), room_for(1000):
        plot(result, path)
    assert contents(tmp_path) == before


def test_a_link_and_a_mode_are_kept(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to("real")
    write_files({link: b"new"})
    assert (link.is_symlink(), real.read_bytes()) == (True, b"new")
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_files({pipe: b"one "})
        with whole(pipe) as file:
            file.write(b"two")
        assert reader.read() == b"one two"
