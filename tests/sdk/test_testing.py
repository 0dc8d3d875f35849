import subprocess
import sys

SUITE = """
import pytest

kept = []

@pytest.fixture
def inferd_config():
    return {"engines": {"probe": {"plugin": "probe"}}}

def test_clean(inferd_client):
    with inferd_client.prepare("probe") as session, session.process(b"x") as result:
        assert bytes(result) == b"x"

def test_drops(inferd_client):
    inferd_client.alloc(11)

def test_keeps(inferd_client, monkeypatch):
    monkeypatch.setattr("inferd.sdk.testing._SETTLE_TIME", 0)
    kept.append(inferd_client.alloc(22))
"""


def test_the_fixture_fails_a_test_that_leaks(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=False
    ).stdout
    assert "2 failed, 1 passed" in output
    assert "11 bytes was never freed" in output
    assert f"22 bytes (allocated) from {tmp_path}/test_suite.py:19" in output
