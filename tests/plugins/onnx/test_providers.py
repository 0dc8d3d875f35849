"""Providers that are plugins."""

from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from inferd.plugins.onnx.session import library
from inferd.sdk import LoadFailed
from tests.support import onnx
from tests.support.opening import opened


@pytest.fixture
def model(tmp_path):
    return onnx.save(tmp_path / "m.onnx", "g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")


def test_a_provider_is_looked_for_in_the_installed_packages(model, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_toy.py").write_text(
        "get_ep_names = lambda: ['ToyProvider']\n"
        f"get_library_path = lambda: {str(tmp_path / 'libtoy.so')!r}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LoadFailed, match=r"'ToyProvider' did not start: .*libtoy\.so"):
        opened(model, providers=["ToyProvider"])
    (bare := tmp_path / "libbare.so").touch()
    with pytest.raises(LoadFailed, match=r"'ToyProvider' did not start: .*libtoy\.so"):
        opened(model, providers=["ToyProvider", "Bare"], provider_library=str(bare))
    with pytest.raises(LoadFailed, match=r"no provider 'Other'.* set `provider_library`"):
        opened(model, providers=["Other"])


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("TensorrtExecutionProvider", {"trt_engine_cache_enable": True}, "trt_engine_cache_prefix"),
        (
            "MIGraphXExecutionProvider",
            {"migraphx_model_cache_dir": "cache"},
            "migraphx_model_cache_dir",
        ),
    ],
)
def test_models_that_differ_only_in_weights_share_no_cache(
    tmp_path, monkeypatch, name, options, key
):
    monkeypatch.chdir(tmp_path)

    def told(weight):
        graph = f"g (float[1] x) => (float[1] y) <float[1] w = {{{weight}}}> {{ y = Mul(x, w) }}"
        path = onnx.save(tmp_path / "model.onnx", graph)
        with (
            mock.patch.object(library(), "get_available_providers", return_value=[name]),
            mock.patch.object(library(), "InferenceSession", side_effect=OSError) as session,
            pytest.raises(LoadFailed, match="ONNX Runtime says"),
        ):
            opened(path, providers=[name], provider_options={name: options})
        return session.call_args.args[3][0][key]

    assert told(2) == told(2) != told(3)
    assert key not in options or (tmp_path / told(2)).is_dir()


def test_the_settings_of_a_plugin_are_not_ignored_without_one(model):
    with pytest.raises(LoadFailed, match="are for a plugin that `providers` names"):
        opened(model, provider_device="npu")


@pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="needs onnxruntime-qnn")
def test_qualcomms_plugin_runs_a_model(model):
    settings = {
        "providers": ["QNNExecutionProvider"],
        "provider_options": {"QNNExecutionProvider": {"backend_type": "htp"}},
        "session_options": {"session.disable_cpu_ep_fallback": True},
    }
    given = np.array([[1, -2, 3, -4]], "float32")
    np.testing.assert_allclose(opened(model, **settings).run([given])[0], [[1, 0, 3, 0]], atol=0.01)
    with pytest.raises(LoadFailed, match="finds no tpu"):
        opened(model, **settings, provider_device="tpu")
