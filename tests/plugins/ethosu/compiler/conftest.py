import pytest

from inferd.sdk import Client, Service
from inferd.sdk.npu import Codegen


@pytest.fixture(scope="module")
def service():
    with Service() as service:
        yield service


@pytest.fixture
def codegen(service):
    with Client(service.dir) as client, Codegen(client) as codegen:
        yield codegen
