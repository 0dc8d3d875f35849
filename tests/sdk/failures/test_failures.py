"""Runs scenarios.txt against the Python client's rules, and against libaie."""

import re
from pathlib import Path

import pytest

from inferd.ipc.errors import BY_NAME
from tests.sdk.failures.clients import Library, Rules
from tests.sdk.failures.script import Script
from tests.support import c

HERE = Path(__file__).parent
TABLE = re.findall(
    r"^(\w.*) \((.*)\)\n((?:    .*\n)+)", (HERE / "scenarios.txt").read_text("utf-8"), re.MULTILINE
)
CODES = {"ok": 0} | {name: error.code for name, error in BY_NAME.items()}
WRAPPED = ("clock_gettime", "epoll_wait", "timerfd_create", "timerfd_settime")

each_scenario = pytest.mark.parametrize(
    ("traits", "steps"), [pytest.param(*rest, id=title) for title, *rest in TABLE]
)


def play(client, traits, steps):
    script, calls = Script(client, traits), {}
    assert script.listen() == ["open"]
    for step in ["opened -> send prepare", "answer prepare", *steps.splitlines()]:
        events, _, effects = step.partition("->")
        for event in events.split(","):
            script.do(event)
            verb, name, *_ = [*event.split(), "release"]
            if verb in ("call", "hurry", "stream", "set", "close"):
                calls[name] = (None, verb in ("call", "hurry", "stream"))
        messages = []
        for effect in filter(None, map(str.strip, effects.split(","))):
            match effect.split():
                case [name, "returned"]:
                    calls[name] = (calls[name][0], False)
                case [name, ending, *still_lent] if ending in CODES:
                    calls[name] = (CODES[ending], bool(still_lent))
                case _:
                    messages.append(effect)
        assert script.listen() == messages, step
        assert client.waiting or client.calls == calls, step
    assert not client.waiting
    assert all(code is not None and not lent for code, lent in calls.values())


@each_scenario
def test_the_python_rules(traits, steps):
    play(Rules("latest_only" in traits), traits, steps)


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    flags = [f"-Wl,--wrap={name}" for name in WRAPPED]
    return c.Library(tmp_path_factory, "sanitized").program(HERE / "puppet.c", *flags)


@each_scenario
def test_the_c_library(puppet, tmp_path_factory, traits, steps):
    with Library(puppet, tmp_path_factory.mktemp("run"), "latest_only" in traits) as client:
        play(client, traits, steps)
        client.quit()
