"""Runs the sweep of Hugging Face architectures: python scripts/hf_sweep.py SWEEP.py [its options]

`--sizes pp_size=2,cp_size=2` adds keywords to each call of `parallelize`. The sweep was written
before `mstorch.record()`, and imports two private names in its place.
"""

import argparse
import runpy
import sys
from functools import partial

import mstorch
from mstorch._planning import observer
from mstorch._runtime import state


def keywords(text: str) -> dict[str, int | str]:
    pairs = (pair.split("=") for pair in text.split(","))
    return {name: int(value) if value.lstrip("-").isdigit() else value for name, value in pairs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--sizes", type=keywords, default={})
    options, sys.argv = parser.parse_known_args()
    vars(mstorch)["parallelize"] = partial(mstorch.parallelize, **options.sizes)
    vars(observer)["observing"] = lambda _: mstorch.record()
    sys.modules["mstorch._runtime.rank"] = state
    runpy.run_path(sys.argv[0], run_name="__main__")
