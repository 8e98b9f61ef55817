"""What a rule's local code knows about its call, and its only way to the other ranks."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Axes, Box, Layout, Shape, merged, unordered
from ..._sharding.signature import Signature
from ..base import Effect, IndexRangeError, autocast_type, host_call, user_line
from ..base.torch_private import assert_async, autocast_enabled, in_backward
from ..data_parallel import Use, mirrored_use, original_of, read, working_copy
from ..redistribute import Peers, Redistribution, linear, unchanged
from ..state import Rank
from ..tensor import ShardedTensor, consistency

Factors = Iterable[str] | None  # None stands for the signature's custom ones


@dataclass(frozen=True)
class LocalContext:
    rank: Rank
    signature: Signature
    layouts: Arrangement
    held: tuple[Layout, ...]  # the inputs' layouts before the call
    redistributions: tuple[Redistribution, ...]

    def axes(self, factors: Factors = None) -> Axes:
        """The axes that shard these factors, outermost factor first."""
        chosen, cuts = self.signature.custom if factors is None else set(factors), self.layouts.cuts
        order = (factor for factor in self.signature.sizes if factor in chosen and factor in cuts)
        return merged(axis for factor in order for axis in cuts[factor].axes)

    def box(self, input: int = 0) -> Box:
        return self.layouts.inputs[input].box(self.rank.index)

    def length(self, factor: str) -> int:
        """How much of a factor this rank has."""
        if factor not in self.layouts.cuts:
            return self.signature.sizes[factor]
        span = self.layouts.cuts[factor].span(self.rank.index)
        return span.stop - span.start

    def output_shape(self, output: int = 0) -> Shape:
        return self._output_shapes[output]

    @cached_property
    def _output_shapes(self) -> list[Shape]:
        return [layout.local_shape(self.rank.index) for layout in self.layouts.outputs]

    def read(self, input: int, x: Tensor) -> Tensor:
        """The shard of an input that the rule `reads_itself`."""
        return read(self.redistributions[input], x, self.fills_all_ranks)

    def autocast(self, input: int, x: Tensor) -> Tensor:
        """For an operator that autocast narrows: a weight is cast before it is gathered.

        That halves the bytes, and autograd would keep a cast of the gathered weight to the end.
        """
        if not (self.redistributions[input].unshards and autocast_enabled()):
            return x
        kind = self.rank.device.type if x.is_meta else x.device.type
        if not (x.dtype == torch.float32 and (dtype := autocast_type(kind))):
            return x
        if (tracer := self.rank.tracer) and tracer.is_weight(x, True):
            return tracer.outside(x, partial(self._narrowed, dtype), x.shape, dtype)
        return self._narrowed(dtype, x) if _is_weight(x) else x

    def _narrowed(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        if not _is_weight(x):
            return x.to(dtype)
        weight = x if (original := original_of(x)) is None else original
        assert isinstance(weight, ShardedTensor)
        return working_copy(self.rank, weight, dtype)

    @cached_property
    def fills_all_ranks(self) -> bool:
        """Whether no rank has an empty shard, on which its kernel may take another path."""
        cuts = self.layouts.cuts.values()
        return all(start < stop for cut in cuts for start, stop in pairwise(cut.bounds))

    def mirrored(self, input: int, x: Tensor) -> Use | None:
        """In place of `read`: where to hand a weight's partial gradient, if that is enough."""
        return mirrored_use(self.redistributions[input], x)

    def peers(self, axes: Axes, why: str) -> Peers:
        """The ranks along `axes`, with their collectives. `why` is for plans and errors."""
        if axes and consistency.is_first_call(self.rank):
            consistency.same_step(self.rank, f"{why}, for {self.layouts.inputs}")
        descent = 0 if in_backward() else self.rank.lineage
        return Peers(self.rank, self.rank.mesh.group(axes), why, lineage=descent)

    def sum(self, x: Tensor, factors: Factors = None, reused: bool = False) -> Tensor:
        """The sum over the ranks that share the factors. `reused` if it meets shards again."""
        if not (axes := unordered(self.axes(factors))):
            return x
        add = self.peers(axes, "sums along a sharded dimension").all_reduce
        return linear(x, add, add if reused else unchanged)

    def extreme(self, x: Tensor, op: str, factors: Factors = None) -> Tensor:
        """The `max` or `min` over the ranks that share the factors, with no gradient.

        `fmax` may drop NaN, and is cheaper on GPUs.
        """
        why = f"takes the {op.removeprefix('f')} along a sharded dimension"
        reduce = partial(self.peers(unordered(self.axes(factors)), why).all_reduce, op=op)
        return linear(torch.detach(x), reduce, unchanged)

    def stack(self, x: Tensor) -> Tensor:
        """The values of the ranks that share the custom factors, along a new first dimension."""
        peers = self.peers(self.axes(), "gathers what the ranks computed along a sharded dimension")
        return linear(x, lambda t: peers.all_gather(t[None]), lambda t: t[peers.index].detach())

    def require(self, input: int, ids: Tensor, valid: Tensor, problem: str, sync: bool) -> None:
        """Raise on every rank unless `valid` holds all over an input, in its held layout."""
        require(self.rank if self.held[input].axes else None, ids, valid, problem, sync)


def _is_weight(x: Tensor) -> bool:
    return getattr(x, "_is_param", False) or original_of(x) is not None


@host_call(Effect.READS)
def require(rank: Rank | None, ids: Tensor, valid: Tensor, problem: str, sync: bool) -> None:
    """Check indices. On a GPU, unless the caller waits for it anyway, the device does the check."""
    if valid.is_meta:
        return
    if valid.device.type != "cpu" and not sync:
        assert_async(valid.all(), f"An index {problem}")
        return
    bad = None if valid.all() else ids[~valid][:1].tolist()[0]
    found = rank.transport.all_gather_object(bad, why="checks indices") if rank else [bad]
    for peer, index in enumerate(found):
        if isinstance(index, int):
            where = f" on rank {peer}" if rank else ""
            raise IndexRangeError(f"At {user_line()}{where}, the index {index} {problem}")
