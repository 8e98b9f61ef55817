"""Simulated ranks on one GPU. They run the NCCL transport's own code down to its collectives."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

from mstorch._runtime.comm import MAIN, NcclTransport, Request, Transport
from mstorch._runtime.state import current

_OPS = {"SUM": torch.sum, "PRODUCT": torch.prod, "MAX": torch.amax, "MIN": torch.amin}
_INTEGERS = torch.uint8, torch.int8, torch.int32, torch.int64


@contextmanager
def no_syncs():
    """Whatever makes the host wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _reduced(terms, op):
    name = next(name for name in _OPS if op == getattr(dist.ReduceOp, name))
    if name in ("MAX", "MIN") and terms.is_floating_point():  # NCCL's are C's fmax and fmin.
        terms = terms.masked_fill(terms.isnan(), torch.inf if name == "MIN" else -torch.inf)
    return _OPS[name](terms, 0)


class NcclOnThreads(NcclTransport):
    """As on NCCL, a group must have been opened, and results come only with the wait."""

    def __init__(self, side):
        Transport.__init__(self, side.rank, side.world)
        self.side, self.device, self.runs_ahead = side, "cuda", True
        self.gather_objects = side.gather_objects
        self.opened = {(self.everyone, MAIN)}

    def prepare(self, group, channel=MAIN):
        if len(group) > 1 and (key := (tuple(sorted(group)), channel)) not in self.opened:
            assert not (current().step and current().step.backward), "a group opens in backward"
            self.opened.add(key)

    process_group, drain = Transport.process_group, Transport.drain

    def _queue(self, collective, request, *args):
        group, name = tuple(sorted(request.group)), collective.__name__
        assert (group, request.channel) in self.opened or len(group) == 1, "no such group"
        out, x = args[0], args[isinstance(args[1], torch.Tensor)]
        assert all(t.is_cuda and t.is_contiguous() for t in (out, x)), "NCCL refuses this"
        assert x.is_floating_point() or x.is_complex() or x.dtype in _INTEGERS, x.dtype
        count, sent = len(group), x.detach().clone()
        if name == "all_to_all_single":
            sends, room = sent.split(args[3]), torch.empty_like(out)
            places = room.split(args[2])
        else:
            sends = sent.view(count, -1) if "scatter" in name and x.numel() else [sent] * count
            room = x.new_empty(count, *sends[0].shape)
            places = room.unbind()
        swap = Request(
            f"NCCL's {name}", group, [*sends], places, request.channel, place=request.place
        )
        arrived = self.side.start(swap)

        def wait():
            arrived()
            result = _reduced(room, args[-1]) if "reduce" in name else room
            result = room[group.index(args[1])] if name == "broadcast" else result
            out.data.copy_(result.view(out.shape))

        return wait
