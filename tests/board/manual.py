"""The commands of docs/install.md. As a script, it prints those under a heading."""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/install.md"


def commands(heading):
    sections = dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#|\Z)", PAGE.read_text(), re.M | re.S))
    (block,) = re.findall(r"^```sh\n(.*?)^```", sections[heading], re.M | re.S)
    return block


if __name__ == "__main__":
    print(commands(sys.argv[1]))
