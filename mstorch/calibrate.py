"""`mstorch run -n N -m mstorch.calibrate [FILE]` measures this machine for the cost model.

Give the file to `mstorch plan --machine FILE`, or to `set_cost_model_context(machine=FILE)`. All
ranks work at once, as they do in training. What a job cannot measure, such as the network from one
host, is left out and stays nominal.
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from math import log2
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from ._launchers import seat
from ._planning.machines import FIGURES, MACHINES, save_machine
from ._runtime.base import clock
from ._runtime.comm import Group, Request
from ._runtime.state import Rank, current
from .communication import init
from .parallel import parallelize

__all__ = []

_Work = Callable[[], object]
_ROUNDS = 7
_ROUND_SECONDS = 0.03
_SCALES = 2**10, 2**12  # the side of the largest matrices on a CPU, and on a GPU
_CHAIN = 16  # blocks of the net on which an operator's overhead is measured


class _Bench:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.is_gpu = rank, rank.device.type != "cpu"
        self.side = _SCALES[self.is_gpu]
        self.elements = 2 * self.side**2  # of a large tensor

    def _run(self, work: _Work, times: int) -> float:
        """The seconds of one call on the slowest rank. All get the same, and so decide alike."""
        self.rank.transport.all_gather_object(None)
        began = clock()
        for _ in range(times):
            work()
        return max(self.rank.transport.all_gather_object((clock() - began) / times))

    def seconds(self, *works: _Work) -> list[float]:
        """The works take turns, so that a change in the machine's speed falls on all of them."""
        once = [min(self._run(work, 1) for _ in range(2)) for work in works]
        times = [max(1, min(1000, round(_ROUND_SECONDS / seconds))) for seconds in once]
        rounds = [[*map(self._run, works, times)] for _ in range(_ROUNDS)]
        return [median(column) for column in zip(*rounds)]

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(shape, device=self.rank.device).to(dtype)

    def products(self, side: int, dtype: torch.dtype = torch.float32) -> _Work:
        """A linear layer's three. Results have their room, as fresh pages cost very unevenly."""
        a, b, out = (self.random(side, side, dtype=dtype) for _ in range(3))
        return lambda: [torch.mm(*pair, out=out) for pair in ((a, b.T), (a, b), (a.T, b))]

    def flops(self, dtype: torch.dtype) -> float:
        """Matrices grow only while that is quick: a CPU may emulate a 16-bit type."""
        for side in (self.side // 8, self.side // 4, self.side // 2, self.side):
            work = self.products(side, dtype)
            if min(self._run(work, 1) for _ in range(2)) > _ROUND_SECONDS:
                break
        return 6 * side**3 / self.seconds(work)[0]

    def memory_bandwidth(self) -> float:
        """The tensors are too many for a cache."""
        rooms = [self.random(self.elements) for _ in range(12)]
        triples = list(zip(rooms[::3], rooms[1::3], rooms[2::3]))
        (seconds,) = self.seconds(lambda: [torch.add(a, b, out=out) for a, b, out in triples])
        return sum(room.nbytes for room in rooms) / seconds

    def overhead(self) -> float:
        """As in a transformer, few of the operators have weights."""
        others = nn.GELU(), nn.Unflatten(2, (2, 4)), nn.Softmax(3), nn.Flatten(2), nn.Tanh()
        net = nn.Sequential(*(layer for _ in range(_CHAIN) for layer in (nn.Linear(8, 8), *others)))
        net, x = parallelize(net, {}), torch.ones(self.rank.world, 4, 8)
        with net.no_sync():  # type: ignore[operator]
            (seconds,) = self.seconds(lambda: net(x).backward(x))
        net.zero_grad()  # Else its gradients would wait for their sum to the end of the process.
        return seconds / len(net)

    def latency(self, group: Group) -> float:
        """In a step the ranks arrive at different times, and one that has waited must wake up."""
        work = self.products(self.side // 4)
        meet = partial(self._sum, self.random(len(group)), group)
        alone, least, both = self.seconds(work, meet, lambda: (work(), meet()))
        return max(least, both - alone) / log2(len(group))

    def _sum(self, x: Tensor, group: Group, meanwhile: _Work = list) -> None:
        wait = self.rank.transport.all_reduce(x, group, None)
        meanwhile()
        wait()

    def _gather(self, shard: Tensor, group: Group) -> None:
        places = shard.new_empty(len(group), len(shard)).unbind()
        self.rank.transport.run(Request("all_gather", group, [shard] * len(group), places), None)()

    def bandwidth(self, group: Group) -> float:
        """The bytes that a rank sends in a second of summing and gathering."""
        x, count = self.random(self.elements), len(group)
        works = partial(self._sum, x, group), partial(self._gather, x[: len(x) // count], group)
        return 3 * x.nbytes * (count - 1) / count / sum(self.seconds(*works))

    def overlap(self, group: Group) -> float:
        work = self.products(self.side // 2)
        summing = partial(self._sum, self.random(self.elements), group)
        *apart, together = self.seconds(work, summing, partial(summing, work))
        return min(1, max(0, (sum(apart) - together) / min(apart)))


def _probes(bench: _Bench) -> dict[str, Callable[[], float]]:
    rank, found = bench.rank, seat()
    size = (found and found.local_size) or rank.world
    if len({*rank.transport.all_gather_object(size)}) > 1:
        sys.exit("mstorch.calibrate needs the same number of ranks on every host.")
    first, everyone = rank.index - rank.index % size, rank.transport.everyone
    host, across = everyone[first : first + size], everyone[rank.index % size :: size]
    probes: dict[str, Callable[[], float]] = {
        "flops": partial(bench.flops, torch.float32),
        "half_flops": partial(bench.flops, torch.bfloat16),
        "memory_bandwidth": bench.memory_bandwidth,
        "overhead": bench.overhead,
    }
    for name, group in (("network_bandwidth", across), ("bandwidth", host)):
        if len(group) > 1:
            rank.transport.prepare(group)
            probes[name] = partial(bench.bandwidth, group)
            probes["latency"] = partial(bench.latency, group)
            probes["overlap"] = partial(bench.overlap, group)
    return probes | ({"ranks_per_host": lambda: size} if len(across) > 1 else {})


def _main(argv: Sequence[str]) -> None:
    parser = ArgumentParser("mstorch run -n N -m mstorch.calibrate", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default="machine.json", help="to write")
    path = parser.parse_args(argv).file
    init()
    bench, measured = _Bench(rank := current()), {}
    if not rank.transport.all_gather_object(path.parent.is_dir() and not path.is_dir())[0]:
        parser.error(f"cannot write {str(path)!r}: give a file in a folder")
    device, probes = "gpu" if bench.is_gpu else "cpu", _probes(bench)
    for name in FIGURES:
        if name in probes:
            measured[name] = probes[name]()
        if rank.index == 0:
            value = measured.get(name, getattr(MACHINES[device], name))
            print(
                f"{name:18} {value:9.3g}  {'measured' if name in probes else 'nominal'}", flush=True
            )
    if rank.index == 0:
        save_machine(path, device, measured)
        print(f"Wrote {path}.")


if __name__ == "__main__":
    _main(sys.argv[1:])
