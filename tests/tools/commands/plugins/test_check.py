import json

import numpy as np
import pytest
from click.testing import CliRunner

from inferd.sdk import Client, InvalidInput, Service
from inferd.tools.commands.plugins import check, contract
from tests.support import inferd
from tests.support.plugins import algorithm

# Each breaks the one rule that starts with these words.
FAULTS = {
    "loads": """
        def load(self, context): raise OSError("no licence")
        def sync_process(self, request): return Response()
    """,
    "answers a request": "def sync_process(self, request): return b'no Response'",
    "leaves a result alone": """
        kept = None
        def prepare(self, session, data): self.kept = None
        def sync_process(self, request):
            if self.kept is None:
                self.kept = request.empty(2**14, "uint8")
            self.kept[:] = sum(bytes(request.msg)[:4096]) % 251
            return Response(request.encode(self.kept))
    """,
    "gives back": """
        def prepare(self, session, data): __import__("os").dup(2)
        def sync_process(self, request): return Response()
    """,
    "is stateless": """
        stateless, count = True, 0
        def sync_process(self, request):
            self.count += 1
            return Response(request.encode(self.count))
    """,
    "survives input": """
        def sync_process(self, request):
            return Response() if request.msg.length != 7 else __import__("os").abort()
    """,
    "survives options": """
        def sync_process(self, request): return Response()
        def set_option(self, session, option, data): __import__("os").abort()
    """,
}
CAMERA = """
    stateless = True
    def sync_process(self, request):
        from inferd.sdk.vision.steps import read_frame
        return Response(request.encode(read_frame(request).width))
"""
STREAMER = """
    stateless = True
    def stream_process(self, request):
        while True:
            yield Response(request.encode(request.msg.length))
"""
TENSORS = """
    from inferd.sdk import TensorSpec as Spec
    stateless = True
    inputs = [Spec("a", "str", (None, 2)), Spec("b", "int32", None), Spec("c", "float32", (0,))]
    def sync_process(self, request):
        assert [(x.dtype.kind, x.shape) for x in decode(request.msg)] == [
            ("U", (1, 2)), ("i", ()), ("f", (0,))
        ]
        return Response()
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    for rule, body in FAULTS.items():
        (folder / f"{rule}.py").write_text(algorithm(rule, body=body))
    (folder / "streamer.py").write_text(algorithm("streamer", body=STREAMER))
    (folder / "camera.py").write_text(algorithm("camera", body=CAMERA))
    (folder / "tensors.py").write_text(algorithm("tensors", body=TENSORS))
    engines = {name: {"plugin": name} for name in (*FAULTS, "camera", "tensors", "streamer")}
    with Service(config={"plugin_path": [folder], "engines": engines}) as service:
        yield service


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_fails_its_own_rule_and_no_other(service, rule):
    with Client(service.dir) as client:
        verdicts = list(contract.Contract(client, rule, [], b"").run())
    assert [each.rule[: len(rule)] for each in verdicts if each.outcome == "failed"] == [rule]


@pytest.mark.parametrize("engine", ["camera", "tensors", "streamer"])
def test_a_plugin_that_takes_frames_lists_its_tensors_or_only_streams_needs_no_input(
    service, engine
):
    with Client(service.dir) as client:
        verdicts = list(contract.Contract(client, engine, [], b"").run())
    assert {each.outcome for each in verdicts} == {"ok"}, verdicts


def test_a_name_that_is_no_engine_is_taken_for_an_installed_plugin():
    ended = CliRunner().invoke(check.command, ["prboe"], catch_exceptions=False)
    assert ended.exit_code == 1
    assert "there is no plugin 'prboe'" in ended.stdout


def test_another_file_is_not_checked_in_the_place_of_the_one_that_is_named(tmp_path):
    for stem in ("backup", "edited"):
        (tmp_path / f"{stem}.py").write_text(algorithm("a"))
    with pytest.raises(InvalidInput, match=r"from .*backup\.py, and not from .*edited\.py"):
        CliRunner().invoke(check.command, [str(tmp_path / "edited.py")], catch_exceptions=False)


def test_a_choosy_plugin_passes_once_it_is_given_input(tmp_path):
    body = """
        stateless = True
        def prepare(self, session, data):
            assert bytes(data) == b"key"
        def async_process(self, request, callback):
            if [getattr(each, "shape", None) for each in decode(request.msg)] != [(3, 5)]:
                raise InvalidInput("wrong shape")
            callback(Response(b"fine"))
    """
    (tmp_path / "choosy.py").write_text(algorithm("choosy", body=body))
    (tmp_path / "key").write_text("key")
    np.save(tmp_path / "x.npy", np.zeros((3, 5)))
    command = ["plugins", "check", "choosy.py", "--prepare", "key"]
    without = inferd(*command, cwd=tmp_path)
    assert without.returncode == 1
    assert "give some with --input (wrong shape)" in without.stdout
    given = inferd(*command, "--input", "x.npy", "--json", cwd=tmp_path)
    assert given.returncode == 0, given.stdout
    assert {each["outcome"] for each in json.loads(given.stdout)["choosy"]} == {"ok"}
