"""Time and memory as things grow. Each case needs processes of its own, for its peak to count.

    python benchmarks/scale.py plan                           a dry run for 1,024 devices
    mstorch run -n 2 benchmarks/scale.py table 8000000        row-sharded, of width 32, LazyAdam
    mstorch run -n 2 benchmarks/scale.py tables 800000 8000000    two such tables, interleaved
    mstorch run -n 2 benchmarks/scale.py steps 5000           a new batch size on every step
    mstorch run -n 2 benchmarks/scale.py peak mstorch         W2's peak; or `peak dtensor`

Memory is read from Linux's /proc.
"""

from __future__ import annotations

import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch


def memory(field: str) -> float:
    """This process's resident memory in MiB: VmRSS now, or VmHWM at its peak."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


AFTER_TORCH = memory("VmHWM")

import mstorch as ms  # noqa: E402
from mstorch import Parameter, Tensor, nn, ops  # noqa: E402
from mstorch.common.initializer import initializer  # noqa: E402
from mstorch.communication import get_group_size, get_rank, init  # noqa: E402


class Stack(nn.Cell):
    """MatMuls whose strategies take turns, so that tensors are redistributed between them."""

    def __init__(self, count: int, width: int, strategies: list[tuple]) -> None:
        super().__init__()
        self.weights = ms.ParameterTuple(
            Parameter(initializer("normal", (width, width))) for _ in range(count)
        )
        self.matmuls = [ops.MatMul().shard(strategies[i % len(strategies)]) for i in range(count)]

    def construct(self, x: Tensor) -> Tensor:
        for matmul, weight in zip(self.matmuls, self.weights):
            x = ops.relu(matmul(x, weight))
        return x.mean()


def trainer(net: nn.Cell, optimizer: type[nn.Optimizer]) -> nn.Cell:
    return nn.TrainOneStepCell(net, optimizer(net.trainable_params())).set_train()


def plan() -> str:
    start = time.perf_counter()
    ms.set_auto_parallel_context(device_num=1024)
    strategies = [
        ((32, 1), (1, 32)),
        ((8, 16), (16, 8)),
        ((1, 1024), (1024, 1)),
        ((1024, 1), (1, 1)),
    ]
    found = ms.explain(
        trainer(Stack(100, 10240, strategies), nn.Adam), initializer(0, (4096, 10240))
    )
    return (
        f"{len(found.collectives)} collectives for {100 * 10240**2 * 4 / 1e9:.0f} GB of weights: "
        f"{time.perf_counter() - start:.1f} s, peak {memory('VmHWM'):.0f} MiB"
    )


def table_step(rows: int) -> Callable[[], float]:
    """A function that trains on 4,096 x 8 fresh, uniformly drawn ids and returns its seconds."""
    lookup = nn.EmbeddingLookup(rows, 32, slice_mode="table_row_slice")
    step, rng = (
        trainer(nn.WithLossCell(lookup, nn.MSELoss()), nn.LazyAdam),
        np.random.default_rng(0),
    )
    target = Tensor(rng.standard_normal((4096, 8, 32), np.float32))

    def timed() -> float:
        ids = Tensor(rng.integers(0, rows, (4096, 8)))
        start = time.perf_counter()
        step(ids, target)
        return time.perf_counter() - start

    return timed


def table(rows: str) -> str:
    shard = int(rows) * 32 * 4 / get_group_size() / 2**20
    lookup = nn.EmbeddingLookup(int(rows), 32, slice_mode="table_row_slice")
    lookup(Tensor([[0]]))
    created = memory("VmHWM") - AFTER_TORCH
    del lookup
    step = table_step(int(rows))
    for _ in range(50):
        step()
    trained = memory("VmHWM") - AFTER_TORCH
    return (
        f"peak above torch's: {created:.0f} MiB after creation ({created / shard:.2f} of the "
        f"shard), {trained:.0f} MiB in training ({trained / shard / 3:.2f} of shard and state)"
    )


def tables(*heights: str) -> str:
    steps = [table_step(int(rows)) for rows in heights]
    times = [[step() for step in steps] for _ in range(105)][5:]
    ratio = statistics.median(row[-1] / row[0] for row in times)
    medians = " and ".join(f"{statistics.median(column) * 1e3:.1f}" for column in zip(*times))
    return f"a step takes {medians} ms: {ratio:.2f} times as long"


def steps(count: str) -> str:
    ranks, marks = get_group_size(), []
    strategies = [((ranks, 1), (1, 1)), ((1, 1), (1, ranks)), ((1, ranks), (ranks, 1))]
    step, rng = trainer(Stack(3, 32, strategies), nn.Adam), np.random.default_rng(0)
    for number, batch in enumerate(rng.permutation(int(count)) + 1, 1):
        step(Tensor(rng.standard_normal((batch, 32), np.float32)))
        if number % (int(count) // 5) == 0:
            marks.append(f"{memory('VmRSS'):.0f}")
    return f"resident MiB after each fifth of the steps: {', '.join(marks)}"


def peak(contender: str) -> str:
    from front_ends import dtensor
    from with_mstorch import mstorch
    from workloads import WORKLOADS

    step = {"mstorch": mstorch, "dtensor": dtensor}[contender](WORKLOADS["W2"]())
    for _ in range(10):
        step()
    return f"{contender} on W2: peak {memory('VmHWM'):.0f} MiB"


def main() -> None:
    cases = {case.__name__: case for case in (plan, table, tables, steps, peak)}
    if len(sys.argv) < 2 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    ms.set_context(device_target="CPU")
    init()
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    result = cases[sys.argv[1]](*sys.argv[2:])
    if get_rank() == 0:
        print(result)


if __name__ == "__main__":
    main()
