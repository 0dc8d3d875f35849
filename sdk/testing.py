"""Fixtures for pytest, which finds them wherever inferd is installed.

```python
@pytest.fixture
def inferd_config():
    return {"engines": {"kws": {"model": "kws.tflite"}}}


def test_scores(inferd_client):
    with inferd_client.prepare("kws") as session:
        ...
```
"""

import gc
import time
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pytest

from inferd.sdk import Client, Service
from inferd.sdk.service import StrPath

_SETTLE_TIME = 5.0  # for frees and late results that are on their way


@pytest.fixture
def inferd_config() -> StrPath | Mapping[str, Any]:
    """Override this with the service's configuration: a TOML file, or the same as a dict."""
    return {}


@pytest.fixture
def inferd_service(inferd_config: StrPath | Mapping[str, Any]) -> Iterator[Service]:
    """Gives a private service. The test fails if any of its clients leaves a buffer unfreed."""
    with Service(config=inferd_config) as service:
        yield service


@pytest.fixture
def inferd_client(inferd_service: Service) -> Iterator[Client]:
    """Gives a client of `inferd_service` that notes where each buffer was allocated."""
    with Client(inferd_service.dir, trace=True) as client:
        yield client


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Check within the test itself, so that a leak is a failure and not a teardown error."""
    fixtures = getattr(item, "funcargs", {})
    if "inferd_service" not in fixtures:
        return (yield)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        yield
        gc.collect()
    for each in caught:
        if "never freed" not in str(each.message):
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    leaks = [str(each.message) for each in caught if "never freed" in str(each.message)]
    leaks += _still_live(fixtures["inferd_service"], fixtures.get("inferd_client"))
    if leaks:
        pytest.fail("\n".join(["the test leaked buffers:", *leaks]), pytrace=False)
    return None


def _still_live(service: Service, client: Client | None) -> list[str]:
    if not service.dir.exists():  # the test has closed it
        return []
    give_up = time.monotonic() + _SETTLE_TIME
    with Client(service.dir) as observer:
        while (live := observer.status()["buffers"]["live"]) and time.monotonic() < give_up:
            time.sleep(0.02)
    if not live:
        return []
    known = client.buffers() if client else []
    lines = [f"{each.length} bytes ({each.kind}) from {each.origin}" for each in known]
    return lines or [f"{live} buffers of the test's own clients are still live"]
