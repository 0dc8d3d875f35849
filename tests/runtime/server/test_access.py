"""Who gets in, tried with real users."""

import json
import os

import pytest

from inferd.sdk import Client, ConfigError
from tests.support.rig import config, script
from tests.support.served import serve, socket_folder, write_config

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")

GROUP, MEMBER, GUEST, STRANGER = 54320, 54321, 54322, 54323

# Imports come first, as root: the interpreter may be installed where other users cannot read.
TRY = """
import json, inferd.ipc.zeromq
os.setgroups(json.loads(sys.argv[3]))
os.setgid(int(sys.argv[2]))
os.setuid(int(sys.argv[2]))

def attempt(action):
    try:
        return action()
    except AccessDenied as error:
        return str(error)

def use(engine, channel):
    with client.prepare(engine, channel=channel) as session:
        assert session.infer("echo", b"x" * 99999) == b"x" * 99999
        return session.infer("who")[0]

with Client(dir) as client:
    found = {
        engine: [attempt(lambda: use(engine, channel)) for channel in ("zmq", "lane")]
        for engine in ("open", "closed")
    }
    found["sees"] = attempt(lambda: sorted(client.status()["engines"]))
    found["reload"] = attempt(client.reload)
print(json.dumps(found))
"""

WAIT = """
os.setgid(int(sys.argv[2]))
os.setuid(int(sys.argv[2]))
with Client(dir, lambda event: print(event.cause)) as client:
    client.status()
    print("connected")
    sys.stdin.read()
"""


def as_user(folder, uid, groups=()):
    with script(TRY, folder, uid, list(groups)) as child:
        return json.loads(child.stdout.read())


def test_by_default_no_other_user_gets_in(tmp_path):
    settings = write_config(tmp_path / "inferd.toml", config(open={}, closed={}))
    with socket_folder() as folder, serve(folder, settings, umask=0), Client(folder) as root:
        root.status()
        refusal = as_user(folder, STRANGER, [GROUP])["open"][0]
    assert (
        f"user {STRANGER} may not use {folder}, which has owner 0, group 0 and mode 0700" in refusal
    )


def test_a_group_and_an_allow_list_widen_access(tmp_path):
    path = tmp_path / "inferd.toml"
    write_config(path, config({"group": GROUP}, open={"allow": [GUEST]}, closed={}))
    with socket_folder() as folder, serve(folder, path, umask=0o077), Client(folder) as root:
        root.status()
        member = as_user(folder, MEMBER, [GROUP])
        assert member["open"] == member["closed"] == [MEMBER, MEMBER]
        assert "may reload" in member["reload"]
        for socket in folder.glob("w*.sock"):  # as a cleaner of temporary files would
            socket.unlink()
        guest = as_user(folder, GUEST)
        assert (guest["open"], guest["sees"]) == ([GUEST, GUEST], ["open"])
        assert all("is not in the `allow` of engine 'closed'" in each for each in guest["closed"])
        assert as_user(folder, MEMBER, [GROUP])["open"] == [MEMBER, MEMBER]
        stranger = as_user(folder, STRANGER)
        assert all(f"user {STRANGER} is not in" in each for each in stranger["open"])
        assert f"user {STRANGER} is not in" in stranger["sees"]

        with script(WAIT, folder, GUEST) as waiting:
            assert waiting.stdout.readline() == "connected\n"
            write_config(path, config({"group": GROUP}, open={}, closed={}))
            root.reload()
            assert f"user {GUEST} is not in" in waiting.stdout.readline()
        assert "may not use" in as_user(folder, GUEST)["open"][0]
        assert as_user(folder, MEMBER, [GROUP])["open"] == [MEMBER, MEMBER]


def test_a_reload_refuses_a_group_that_the_sockets_cannot_be_given_to(tmp_path):
    path = write_config(tmp_path / "inferd.toml", config())
    contained = ["setpriv", "--bounding-set", "-chown"]  # root, in a container with no capabilities
    with socket_folder() as folder, serve(folder, path, contained), Client(folder) as root:
        root.status()
        write_config(path, config({"group": GROUP}))
        with pytest.raises(ConfigError, match=f"cannot give its sockets to group {GROUP}"):
            root.reload()
        assert root.status()["server"]["restarts"] == 0
