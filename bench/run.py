"""Set up the benchmark's virtualenv, peers included, and run it: python bench/run.py --help"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))

from environment import ROOT, Environment

if __name__ == "__main__":
    if sys.platform == "win32":
        sys.exit("The benchmark needs Linux or macOS: it uses process groups and getrusage.")
    environment = Environment("bench").prepare()
    environment.hand_over("python", "-P", "-m", "bench.compare", *sys.argv[1:], PYTHONPATH=str(ROOT))
