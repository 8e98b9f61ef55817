"""Runs the sweep of Hugging Face architectures: python scripts/hf_sweep.py SWEEP.py [its options]

The sweep was written before `mstorch.record()`, and imports two private names in its place.
"""

import runpy
import sys

import mstorch
from mstorch._planning import observer
from mstorch._runtime import state

if __name__ == "__main__":
    vars(observer)["observing"] = lambda _: mstorch.record()
    sys.modules["mstorch._runtime.rank"] = state
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
