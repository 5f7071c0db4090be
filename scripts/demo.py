"""Set up a virtualenv and run `callboard demo` in it: python scripts/demo.py [demo options]"""

import sys

from environment import Environment

if __name__ == "__main__":
    Environment("demo").prepare().hand_over("callboard", "demo", *sys.argv[1:])
