import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from inferd.sdk import Client
from tests.support.leaks import Resources
from tests.support.rig import Gate

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # or idle threads spin for 50 ms in each new process
os.environ.pop("INFERD_DIR", None)  # or `inferd npu` would use the developer's own service

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """End with the plugins' tests, whose last files are short, so that no core is left idle."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/plugins/"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each leak check's collection would go through all the modules and tests
    threadpool_limits(1)  # as in a worker. Spare BLAS threads spin on cores that other tests need.


@pytest.fixture(scope="session")
def data():
    """The folder of outside test data."""
    folder = os.environ.get("INFERD_TEST_DATA")
    if folder is None:
        pytest.skip("INFERD_TEST_DATA is not set")
    assert Path(folder).is_dir(), f"INFERD_TEST_DATA is {folder}, which is not a folder"
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def nothing_leaks(request):
    """Every test ends with the descriptors, segments and children that it began with.

    A service may be shared by a module's tests; a client belongs to one test.
    """
    before, failed = Resources.now(), request.session.testsfailed
    yield
    if request.session.testsfailed == failed:  # a failure's traceback holds on to everything
        before.assert_restored()


@pytest.fixture
def client(service):
    """Of the `service` that the test's module defines."""
    with Client(service.dir) as client:
        yield client


@pytest.fixture(params=["zmq", "lane"])
def channel(request):
    return request.param


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
