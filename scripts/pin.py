"""Bring constraints.txt up to date with pyproject.toml: python scripts/pin.py [--upgrade]

Existing pins stay unless `--upgrade` or `--upgrade-package NAME` is given.
"""

import os
import sys

from environment import CONSTRAINTS, PYPROJECT, ROOT, Environment

if __name__ == "__main__":
    groups = PYPROJECT["dependency-groups"]
    environment = Environment("pin")
    environment.install(groups["pin"], pinned=False)
    os.chdir(ROOT)
    environment.hand_over(
        "uv",
        *("pip", "compile", "pyproject.toml", "--all-extras"),
        *(f"--group={group}" for group in groups if group != "pin"),
        *("--universal", "--python-version=3.11"),  # one file for every system and supported Python
        *("--quiet", "--no-annotate", "--custom-compile-command=python scripts/pin.py"),
        *("--output-file", CONSTRAINTS.name, *sys.argv[1:]),
    )
