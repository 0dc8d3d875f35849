import msgspec
import pytest

from inferd.runtime.loader import sources
from inferd.runtime.loader.inspection import inspect
from inferd.tools.commands.plugins import overview
from tests.support import inferd
from tests.support.plugins import ANSWER_WITH_NAME, algorithm, install

NEEDY = "init = classmethod(lambda cls: __import__('vendor_sdk'))" + ANSWER_WITH_NAME
CARD = """
from inferd.sdk.kinds import *
print("chatter")

@register_device(name="card", api="1.0")
class Card(Device):
    def absence(self):
        return "nothing is plugged in"

@register_backend(name="card-kernels", api="1.0")
class CardKernels(Backend):
    devices = ("card",)
    init = classmethod(lambda cls: {"libcard": "4.2"})
    def load(self, graph, target): ...

@register_jit(name="lazy", api="1.0")
class Lazy(Jit): ...
"""


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    files = {
        "a_twin": algorithm("twin"),
        "b_twin": algorithm("twin") + algorithm("twin", 2).replace("Algorithm", "Second"),
        "card": CARD,
        "crash": "import os; os.abort()\n" + algorithm("crash"),
        "mixed": algorithm("needy", body=NEEDY)
        + algorithm("newer", api="1.1").replace("Algorithm", "Newer"),
        "plain": "class Plain: pass",
    }
    for stem, text in files.items():
        (folder / f"{stem}.py").write_text(text)
    (folder / "inferd.toml").write_text('plugin_path = ["."]')
    site = install(folder / "site", "outside", algorithm("unlisted"), "promised")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site))
        patch.setenv("INFERD_LOG", "trace")
        ended = inferd("plugins", "--config", folder / "inferd.toml", "--json", "--timeout", 60)
    assert ended.returncode == 0, ended.stderr
    assert "running the init hook of the backend 'card-kernels'" in ended.stderr
    return msgspec.json.decode(ended.stdout, type=overview.Survey)


def test_plugins_are_listed_by_kind_in_the_order_of_loading(survey):
    order = ["jit", "device", "layers", "backend", "framework", "deployment", "algorithm"]
    assert list(survey.plugins) == order
    assert [each.name for each in survey.plugins["framework"]] == ["onnx", "ort", "pte", "tflite"]
    assert [each.version for each in survey.plugins["algorithm"] if each.name == "twin"] == [1, 2]


def test_each_device_is_shown_with_its_backends(survey):
    devices = {each.name: each for each in survey.devices}
    assert devices["cpu"].present
    always = [name for name in devices["cpu"].backends if name != "executorch"]  # an extra
    assert always == ["litert", "litert-reference", "numpy", "onnxruntime"]
    assert devices["card"].backends == ["card-kernels", *devices["cpu"].backends]
    assert (devices["card"].present, devices["card"].absence) == (False, "nothing is plugged in")


def test_init_hooks_report_libraries(survey):
    assert survey.libraries["libcard"] == "4.2"
    assert {"ai_edge_litert", "onnxruntime"} <= survey.libraries.keys()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("crash", "killed by SIGABRT"),
        ("lazy", "must define compile"),
        ("needy", "No module named 'vendor_sdk'"),
        ("newer", "is for plugin API '1.1'"),
        ("plain", "missing declaration"),
        ("promised", "missing declaration"),
        ("twin", "duplicate name"),
        ("unlisted", "no entry point named 'unlisted'"),
    ],
)
def test_each_rejected_plugin_has_its_reason(survey, name, reason):
    (rejected,) = [each for each in survey.rejected if each.name == name]
    assert reason in rejected.reason


def test_the_text_has_what_the_json_has(survey, capsys):
    overview.show(survey)
    text = " ".join(capsys.readouterr().out.split())
    for part in ("twin (version 2)", "(not present: nothing is plugged in)", "libcard 4.2"):
        assert part in text
    assert "crash.py) it crashes" in text


def test_an_import_that_hangs_is_ended(tmp_path):
    (tmp_path / "hang.py").write_text("import signal; signal.pause()")
    (source,) = sources.files([str(tmp_path)])
    assert inspect(source, [], timeout=0.5).problem == "hangs: it had not loaded after 0.5 s"
