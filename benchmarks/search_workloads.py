"""Time the workloads with their strategies removed and searched for, against those by hand.

    mstorch run -n 2 benchmarks/search_workloads.py [W1,W2,W3,W5] [ROUNDS]

In the output, `floor` is mstorch with the strategies by hand.
"""

from __future__ import annotations

import sys
from functools import partial

import torch

import mstorch as ms
from compare import training
from mstorch.communication import init
from with_mstorch import training_step
from workloads import Step, Workload


def contender(mode: str, w: Workload) -> Step:
    step = training_step(w)
    if mode != "semi_auto":
        for member in vars(step.network).values():
            if isinstance(member, ms.ops.Primitive):
                member.shard(None)
    parallel = ms.parallel.AutoParallel(step.set_train(), mode)
    parallel.dataset_strategy("full_batch")
    return partial(parallel, ms.Tensor(w.x), ms.Tensor(w.y))


def main(keys: str = "W1,W2,W3,W5", rounds: str = "31") -> None:
    torch.set_num_threads(1)
    init()
    contenders = {
        "floor": partial(contender, "semi_auto"),
        "searched": partial(contender, "dynamic_programming"),
    }
    for key in keys.split(","):
        training(key, contenders, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
