"""Step times on GPUs, beside those of plain torch on one GPU.

    mstorch run -n 2 benchmarks/gpu_step.py [--width 1024] [--layers 4] [--tokens 8 1024]

Times are medians of interleaved rounds. Each round is several steps, with one wait at its end.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mstorch as ms
from llama_step import PLAN, VOCABULARY, Llama
from mstorch.communication import get_group_size, get_rank, init

Step = Callable[[], Tensor]


def trainer(model: nn.Module, batch: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def with_backward(fn: Callable[[Tensor], Tensor], x: Tensor) -> Step:
    x.requires_grad_()
    return lambda: torch.autograd.grad(fn(x), x, x)[0]


def compare(name: str, ours: Step, plain: Step, rounds: int, steps: int) -> None:
    def seconds(step: Step) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    pairs = [(seconds(ours), seconds(plain)) for _ in range(rounds + 1)][1:]
    ratio = statistics.median(a / b for a, b in pairs)
    base = statistics.median(b for _, b in pairs)
    if get_rank() == 0:
        print(f"{name:40} {ratio:5.2f} times plain torch's {base * 1e3:.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs=2, default=(8, 1024), help="batch and length")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="in a round")
    options = parser.parse_args()
    init()
    torch.manual_seed(0)
    world, timing = get_group_size(), (options.rounds, options.steps)
    model = Llama(options.width, options.layers)
    batch = torch.randint(VOCABULARY, (2, *options.tokens)).cuda()
    for kind, plan in {"tensor": PLAN, "data": {}}.items():
        ours = trainer(ms.parallelize(copy.deepcopy(model), plan), batch)
        plain = trainer(copy.deepcopy(model).cuda(), batch)
        torch.testing.assert_close(float(ours()), float(plain()), rtol=2e-2, atol=0)
        compare(f"Llama, {kind}-parallel on {world} GPU(s)", ours, plain, *timing)
        for graphs, name in enumerate(["captured", "captured, with CUDA graphs"]):
            os.environ["MSTORCH_CUDA_GRAPHS"], captured = str(graphs), ms.capture(ours)
            for _ in range(4):
                captured()
            compare(f"  {name}", captured, plain, *timing)

    rows, length = options.tokens
    x = torch.randn(rows, options.width // 64, length, 64, device="cuda", dtype=torch.bfloat16)
    for name, fn in {
        "dropout": lambda x: F.dropout(x, 0.1),
        "attention with dropout": lambda x: F.scaled_dot_product_attention(
            x, x, x, None, 0.1, True
        ),
    }.items():
        compare(name, with_backward(fn, ms.Tensor(x)), with_backward(fn, x.clone()), *timing)


if __name__ == "__main__":
    main()
