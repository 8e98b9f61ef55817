"""A tensor-parallel Llama-style training step with compiled blocks, over the same step run eagerly.

    mstorch run -n 2 benchmarks/compiled_block.py [--width 512] [--layers 4] [--tokens 4 128]

The blocks go through `torch.compile(fullgraph=True)` with Inductor, which needs a C++ compiler. The
losses of three steps are compared first. Times are medians of interleaved rounds.
"""

from __future__ import annotations

import copy
import statistics

import torch

import mstorch as ms
from llama_step import PLAN, VOCABULARY, Llama, parse, seconds, trainer
from mstorch.communication import get_rank, init


def main() -> None:
    options = parse(__doc__)
    init()
    torch.manual_seed(0)
    plain = Llama(options.width, options.layers)
    compiled, eager = (ms.parallelize(copy.deepcopy(plain), PLAN) for _ in range(2))
    for layer in compiled.layers:
        layer.compile(fullgraph=True)
    batch = torch.randint(VOCABULARY, (2, *options.tokens)).to(eager.embed.weight.device)
    steps = trainer(compiled, batch), trainer(eager, batch)
    first = [seconds(step) for step in steps]
    for _ in range(3):
        torch.testing.assert_close(*(step() for step in steps), rtol=1e-4, atol=0)
    pairs = [[seconds(step) for step in steps] for _ in range(options.rounds)]
    if get_rank() == 0:
        low, ratio, high = statistics.quantiles(a / b for a, b in pairs)
        base = statistics.median(b for _, b in pairs)
        print(f"time        {ratio:.2f} times the eager {base * 1e3:.1f} ms")
        print(f"quartiles   {low:.2f} to {high:.2f}")
        print(f"first step  {first[0]:.1f} s against {first[1]:.1f} s")


if __name__ == "__main__":
    main()
