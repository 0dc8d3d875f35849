import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    text = (ROOT / "packaging/inferd.service").read_text()
    (unit := tmp_path / "inferd.service").write_text(text.replace("/opt/inferd", sys.prefix))
    command = ["systemd-analyze", "verify", unit]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")  # an unknown key is only a warning
