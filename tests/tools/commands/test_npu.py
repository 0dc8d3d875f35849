import json

import pytest
from click.testing import CliRunner

from inferd.plugins.ethosu.compiler.vela import read_model
from inferd.plugins.ethosu.device.compiled import programs
from inferd.sdk import Service
from inferd.tools.cli import main
from tests.plugins.ethosu.compiler.models import chain
from tests.support import inferd

U65 = "--accelerator=ethos-u65-256"


@pytest.fixture(scope="module")
def service():
    with Service() as service:
        yield service


@pytest.fixture
def npu(service, tmp_path, monkeypatch):
    """Runs `inferd npu` beside net.tflite, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    chain(tmp_path / "net.tflite", "CONV_2D", "SIN", "TANH")

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, ["npu", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_compile_reports_memory_and_what_stays_on_the_cpu(npu, tmp_path):
    printed = npu("compile", "net.tflite", U65, "--optimise=size", "--ignore-ops=TANH,ABS")
    for words in ("Sram", "2 operators", "1: SIN 't1': ", "2: TANH 't2': ", "net_vela.tflite"):
        assert words in printed
    assert len(programs(read_model((tmp_path / "net_vela.tflite").read_bytes()))) == 1


def test_compile_checks_its_result_unless_told_not_to(npu, tmp_path):
    chain(tmp_path / "net.tflite")
    assert "check   agrees with the CPU" in npu("compile", "net.tflite", U65)
    assert "check   not checked" in npu("compile", "net.tflite", U65, "--no-check")


def test_a_private_service_keeps_its_cache_between_runs(tmp_path):
    chain(tmp_path / "net.tflite")
    command = ["npu", "compile", "net.tflite", "--accelerator=ethos-u85-512", "--cache-dir=cache"]
    for name, cached in (("a/first", False), ("second", True)):
        result = inferd(*command, "-o", name, "--json", cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        assert json.loads(result.stdout)["cached"] is cached
    assert (tmp_path / "a/first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_failure_says_why_and_writes_nothing(npu, tmp_path):
    model = (tmp_path / "net.tflite").read_bytes()
    (tmp_path / "half.tflite").write_bytes(model[: len(model) // 2])
    (tmp_path / "wide.ini").write_text("[a]", encoding="utf-16")
    with (tmp_path / "huge.tflite").open("wb") as file:
        file.truncate(2**30)
    before = set(tmp_path.iterdir())
    for arguments, words in [
        (["half.tflite"], "cannot read the model"),
        (["huge.tflite"], "larger than the limit"),
        (["absent.tflite"], "cannot read absent.tflite"),
        (["net.tflite", "--strict"], "SIN 't1'"),
        (["net.tflite", "--vela-config=wide.ini"], "not UTF-8"),
        (["net.tflite", "-o", "net.tflite"], "would overwrite a file that the command reads"),
        (["net.tflite", "-o", "half.tflite/out"], "cannot write"),
    ]:
        assert words in npu("compile", U65, *arguments, status=1)
    assert set(tmp_path.iterdir()) == before
    assert (tmp_path / "net.tflite").read_bytes() == model


def test_disasm_reads_models_and_payloads(npu, tmp_path):
    npu("compile", "net.tflite", U65, "-o", "out")
    listing = npu("disasm", "out")
    for words in ("CONV", "kernel  3x3", "operator 1: SIN", "'x' int8 (1, 8, 8, 8)", "STOP"):
        assert words in listing
    program = programs(read_model((tmp_path / "out").read_bytes()))[0]
    (tmp_path / "payload").write_bytes(program.payload_bytes)
    alone = npu("disasm", "payload")
    assert "CONV" in alone
    assert alone in listing
    assert "KERNEL_WIDTH_M1" in npu("disasm", "--registers", "payload")
    (tmp_path / "payload").write_bytes(program.payload_bytes[:100])
    assert "but holds 68" in npu("disasm", "payload", status=1)


def test_disasm_says_what_it_cannot_read(npu, tmp_path):
    assert "not compiled" in npu("disasm", "net.tflite", status=1)
    (tmp_path / "empty").touch()
    assert "neither" in npu("disasm", "empty", status=1)
