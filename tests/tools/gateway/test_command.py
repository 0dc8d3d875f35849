"""What the command refuses before it listens. No test here opens a socket."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from inferd.sdk import ConfigError
from inferd.tools.gateway import command as gateway


class Listening(Exception):
    pass


@pytest.fixture
def outcome(monkeypatch):
    def listen(address, port):
        raise Listening(address, port)

    def run(*arguments, token=None):
        env = {gateway.TOKEN_VARIABLE: token}
        return CliRunner().invoke(gateway.command, arguments, env=env).exception

    monkeypatch.setattr(gateway, "_listen", listen)
    return run


def test_the_default_is_loopback(outcome):
    assert outcome().args == outcome("--host=localhost").args == ("127.0.0.1", 8000)
    assert outcome("--host=::1", "--port=9").args == ("::1", 9)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_any_other_address_needs_a_token(outcome, host):
    assert "needs a token" in str(outcome(f"--host={host}"))
    assert outcome(f"--host={host}", token="s3cret").args == (host, 8000)


@pytest.mark.parametrize("token", ["", "\n", "two words", "größe"])
def test_a_bad_token_is_not_taken_for_none(outcome, tmp_path, token):
    (tmp_path / "token").write_text(token)
    for error in (outcome(token=token), outcome(f"--token-file={tmp_path / 'token'}")):
        assert isinstance(error, ConfigError) and "must hold a token" in str(error)


def test_a_host_is_never_looked_up(outcome):
    assert "takes an IP address" in str(outcome("--host="))


def test_without_the_extra_there_is_help_and_advice():
    script = (
        "import sys\n"
        "sys.modules.update(starlette=None, uvicorn=None, prometheus_client=None)\n"
        "from inferd.tools.cli import main\n"
        "main(['gateway', '--help'], standalone_mode=False)\n"
        "main(['gateway', '--port=0'])"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "--token-file" in ended.stdout
    assert ended.returncode == 2 and "pip install 'inferd[gateway]'" in ended.stderr
