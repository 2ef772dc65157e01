"""Prints pip constraints that pin each lower bound in setup.cfg, for `make test-lowest`."""

import re
from pathlib import Path

requirements = (Path(__file__).parents[1] / "setup.cfg").read_text("utf-8")
for name, lowest in re.findall(r"^ +([\w.-]+)(?:\[\w+\])?>=([\d.]+)", requirements, re.MULTILINE):
    print(f"{name}=={lowest}")
