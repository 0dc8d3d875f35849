from contextlib import chdir

import pytest

from inferd.sdk import Client, Service
from inferd.sdk.npu import Codegen
from tests.plugins.ethosu.networks import Network, convolution
from tests.support.opening import opened


@pytest.fixture(scope="package")
def service():
    with Service() as service:
        yield service


@pytest.fixture
def on_npu(service):
    """Opens a model in this process. The service is there to compile it."""

    def open_on_npu(model, accelerator=None, device="ethos-u-emulator", **settings):
        if accelerator:
            settings["accelerator"] = accelerator
        heuristics = {} if "delegate" in settings else {"heuristic::litert-reference::*": 200}
        with chdir(service.dir):
            return opened(model, device=device, heuristics=heuristics, **settings)

    return open_on_npu


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """Two convolutions, from 4x4x2 values. `path` is its file."""
    net = Network(1)
    convolution(net, convolution(net, net.input((1, 4, 4, 2))))
    net.path = net.save(tmp_path_factory.mktemp("small") / "small.tflite")
    return net


@pytest.fixture(scope="package")
def compiled(service, small):
    """The same, compiled for the ethos-u65-256."""
    with Client(service.dir) as client, Codegen(client) as codegen:
        model = codegen.compile(small.path.read_bytes(), "ethos-u65-256").model
    path = small.path.with_name("compiled.tflite")
    path.write_bytes(model)
    return path
