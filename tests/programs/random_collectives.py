"""Collectives of random kinds, sizes, types and groups, several in flight, checked byte by byte.

The tests run a few hundred. For a long run:

    mstorch run -n 5 --shared-memory tests/random_collectives.py 100000
"""

import random
import sys
from functools import reduce

import torch

from mstorch._runtime.comm import MAIN, MIRROR, Request
from mstorch._runtime.state import current
from mstorch.communication import init

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DTYPES += [torch.int64, torch.int16, torch.uint8]
OPS = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
LARGEST = 2**21  # elements; in float32 that goes twice round the slots of a link


class Cases:
    """Every rank draws the same cases, and so knows what all the others send."""

    def __init__(self, transport, seed):
        self.transport, self.rank, self.rng = transport, transport.rank, random.Random(seed)
        values = torch.randn(2 * LARGEST, generator=torch.Generator().manual_seed(seed)) * 4
        self.pools = {t: (values.abs() if t == torch.uint8 else values).to(t) for t in DTYPES}

    def size(self):
        most = LARGEST if self.rng.random() < 0.1 else 4096
        return int((most + 1) ** self.rng.random()) - 1

    def tensor(self, size):
        step = 2 if self.rng.random() < 0.2 else 1
        start = self.rng.randrange(2 * LARGEST - size * step + 1)
        return self.pools[self.dtype][start : start + size * step : step]

    def room(self, size):
        return torch.full((size, 1 + size % 2), 77, dtype=self.dtype)[:, 0]

    def reduced(self, terms, op):
        wide = torch.float32 if self.dtype in (torch.bfloat16, torch.float16) else self.dtype
        return reduce(OPS[op], [term.to(wide) for term in terms]).to(self.dtype)

    def all_reduce(self, group, own, channel):
        size, op, scratch = self.size(), self.rng.choice(list(OPS)), self.rng.random() < 0.5
        scratch &= channel == MAIN  # gloo's ring for buckets sums in another order.
        terms = [self.tensor(size) for _ in group]
        if own is not None:
            x = terms[own].clone() if scratch else terms[own]
            wait = self.transport.all_reduce(x, group, None, op, channel, scratch)
            return lambda: [wait()], [self.reduced(terms, op)]

    def reduce_scatter(self, group, own, channel):
        sizes, op = [self.size() for _ in group], self.rng.choice(list(OPS))
        pieces = [[self.tensor(size) for size in sizes] for _ in group]
        if own is not None:
            wait = self.transport.start(
                Request("reduce_scatter", group, pieces[own], (), channel, op)
            )
            return lambda: [wait()], [self.reduced([row[own] for row in pieces], op)]

    def exchange(self, kind, pieces, group, own, channel):
        if own is not None:
            want = [row[own] for row in pieces]
            places = [self.room(len(piece)) for piece in want]
            wait = self.transport.start(Request(kind, group, pieces[own], places, channel))
            return lambda: (wait(), places)[1], want

    def all_gather(self, group, own, channel):
        pieces = [[self.tensor(self.size())] * len(group) for _ in group]
        return self.exchange("all_gather", pieces, group, own, channel)

    def all_to_all(self, group, own, channel):
        pieces = [[self.tensor(self.size()) for _ in group] for _ in group]
        return self.exchange("all_to_all", pieces, group, own, channel)

    def broadcast(self, group, own, channel):
        x, root = self.tensor(self.size()), self.rng.choice(group)
        if own is not None:
            got = self.transport.broadcast(x if root == self.rank else x * 0, root, group, None)
            return lambda: [got], [x]

    def start(self):
        """A function that waits for this rank's results, and what they must be."""
        rng, everyone = self.rng, range(self.transport.world)
        some = rng.sample(everyone, rng.randint(1, len(everyone)))
        group = tuple(some if rng.random() < 0.3 else everyone)
        own = group.index(self.rank) if self.rank in group else None
        self.dtype = rng.choice(DTYPES)
        kinds = self.all_reduce, self.reduce_scatter, self.all_gather, self.all_to_all
        kind = rng.choice([*kinds, self.all_reduce, self.broadcast])
        return kind(group, own, rng.choice([MAIN, MIRROR]))


def raw(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(torch.uint8)


def check(count, seed=0):
    """Returns the number of bytes that this rank has compared."""
    cases, compared = Cases(current().transport, seed), 0
    while count:
        started = [cases.start() for _ in range(min(count, cases.rng.choice([1, 1, 2, 5])))]
        cases.rng.shuffle(started)
        count -= len(started)
        for wait, wanted in filter(None, started):
            for got, want in zip(wait(), wanted, strict=True):
                assert got.dtype == want.dtype and got.shape == want.shape
                assert not want.numel() or torch.equal(raw(got), raw(want)), f"{count} from the end"
                compared += want.nbytes
    return compared


if __name__ == "__main__":
    init()
    compared = check(int(sys.argv[1]))
    print(f"rank {current().index} on {type(current().transport).__name__}: {compared} right bytes")
