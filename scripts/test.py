"""Build the wheel and run the tests against it: python scripts/test.py [pytest arguments]

Paths are relative to the checkout. Two workers share the tests; `-n 0` runs them in one process.
"""

import os
import sys

from environment import ROOT, Environment

NEED_ONE_PROCESS = {"--pdb", "--trace", "-s", "--capture=no", "no:xdist"}

if __name__ == "__main__":
    arguments = sys.argv[1:]
    # The user's own -n comes later on the command line, and so overrides this one.
    workers = [] if NEED_ONE_PROCESS.intersection(arguments) else ["-n", "2", "--dist", "worksteal"]
    environment = Environment("test").prepare()
    os.chdir(ROOT)
    environment.hand_over("pytest", *workers, *arguments)
