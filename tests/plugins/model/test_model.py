import numpy as np
import pytest

from inferd.sdk import Client, InvalidInput, Service
from tests.support.tflite import add_constant


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    add_constant(folder / "add.tflite")
    with Service([folder]) as service:
        yield service


@pytest.fixture(params=["zmq", "lane"])
def add(service, request):
    with Client(service.dir) as client, client.prepare("add", channel=request.param) as session:
        yield session


def test_free_dimensions_take_any_size(add):
    for rows in (1, 5000, 2):
        x = np.arange(rows * 4, dtype="float32").reshape(rows, 4)
        np.testing.assert_array_equal(add.infer(x), x + 1)


def test_nothing_is_cast(add):
    with pytest.raises(InvalidInput, match=r"'x' must be float32 of shape \(any, 4\).*float64"):
        add.infer(np.zeros((1, 4)))
