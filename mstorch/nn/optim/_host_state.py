"""An optimizer's state when each host takes its own steps.

Between steps, a tensor of state has one more dimension in front, with an entry for each host. So it
is an ordinary global value, which checkpoints save and load in full. Hosts that share one copy of a
weight have equal entries.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ..._runtime.base import no_dispatch, user_line
from ..._runtime.redistribute import redistribution
from ..._runtime.state import Rank
from ..._runtime.tensor import (
    DeferredInit,
    Fill,
    Role,
    ShardedTensor,
    deferred_init_of,
    dtensor,
    global_shape,
    held_layout,
    layout_of,
    meta,
    placeholder,
    replace_data,
    role_of,
)
from ..._sharding.hosts import HOST_SIZE, axes_of, replica_bits
from ..._sharding.layout import Box, Cut, Layout, Shape
from .optimizer import Optimizer

State = list[tuple[ShardedTensor, Tensor]]  # each tensor with its weight


def state_of(optimizer: Optimizer) -> State:
    """What depends on the gradients: the tuples that have a Parameter for each weight."""
    weights = optimizer.parameters
    found: dict[int, tuple[ShardedTensor, Tensor]] = {}
    own = {id(p): p for p in optimizer.get_parameters() if role_of(p) is not Role.HOST_COUNTER}
    for weight in weights:
        own.pop(id(weight), None)
    for value in (v for module in optimizer.modules() for v in vars(module).values()):
        if isinstance(value, (tuple, list)) and len(value) == len(weights):
            found |= {id(item): (item, w) for item, w in zip(value, weights) if id(item) in own}
    for key, item in own.items():
        if key not in found and any(size > 1 for size in global_shape(item)):
            raise TypeError(
                f"AdaSum at {user_line()} keeps an optimizer's state for each host, and cannot "
                f"tell which weight {item.name} belongs to. Keep it in a tuple like `parameters`."
            )
    return list(found.values())


def _fill_every_entry(fill: Fill, out: Tensor, box: Box, shape: Shape, token: int) -> None:
    for entry in out:
        fill(entry, box[1:], shape[1:], token)


def _fill_from_entry(
    fill: Fill, entry: int, hosts: int, out: Tensor, box: Box, shape: Shape, token: int
) -> None:
    fill(out[None], (slice(entry, entry + 1), *box), (hosts, *shape), token)


def _defer(item: ShardedTensor, shape: Shape, init: DeferredInit) -> None:
    replace_data(item, placeholder(shape, item.dtype, item.device), None)
    item._pending = init


def give_each_host(item: ShardedTensor, hosts: int) -> None:
    """Add the dimension. Every host starts from the present value. Dispatch must be off."""
    if init := deferred_init_of(item):
        every = DeferredInit(partial(_fill_every_entry, init.fill), init.origin)
        _defer(item, (hosts, *global_shape(item)), every)
        return
    layout = layout_of(item)
    layout = layout and Layout(layout.world, (Cut.even(hosts), *layout.cuts))
    replace_data(item, torch.stack([item.detach()] * hosts), layout)


@contextmanager
def own_entries(rank: Rank, state: State) -> Iterator[None]:
    """For a step: the state has the shapes that the optimizer gave it, and this host's values."""
    taken = []
    try:
        with no_dispatch(), torch.no_grad():
            for item, weight in state:
                layout = held_layout(rank, meta.known_twin(rank, weight))
                cut = Cut.even(rank.world // HOST_SIZE, axes_of(replica_bits(layout)))
                twin = meta.twin(rank, item)
                assert isinstance(twin, ShardedTensor)
                was = twin, cut, deferred_init_of(twin), layout_of(twin)
                _take_entry(rank, twin, cut)
                taken.append(was)
        yield
    finally:
        with no_dispatch(), torch.no_grad():
            for was in taken:
                _put_back(rank, *was)


def _take_entry(rank: Rank, item: ShardedTensor, cut: Cut) -> None:
    (hosts, *shape), entry = global_shape(item), cut.span(rank.index).start
    held, data = held_layout(rank, item), item.detach()
    item._state.agreed = True  # From here on, hosts are meant to differ.
    if init := deferred_init_of(item):
        _defer(item, tuple(shape), DeferredInit(partial(_fill_from_entry, init.fill, entry, hosts)))
    elif held.cuts[0] == cut and layout_of(item):
        is_laid_out = rank.config.global_view
        replace_data(item, data[0], Layout(rank.world, held.cuts[1:]) if is_laid_out else None)
    else:
        wanted = Layout(rank.world, (cut, *map(Cut.even, shape)))
        replace_data(item, redistribution(rank, held, wanted)(data)[0].clone(), None)


def _put_back(
    rank: Rank, item: ShardedTensor, cut: Cut, init: DeferredInit | None, before: Layout | None
) -> None:
    if init and deferred_init_of(item):  # The optimizer has no use for it.
        _defer(item, (cut.bounds[-1], *global_shape(item)), init)
        return
    layout = Layout(rank.world, (cut, *held_layout(rank, item).cuts))
    data, entries = item.detach(), layout.local_shape(rank.index)[0]
    replace_data(item, data[None] if entries == 1 else torch.stack([data] * entries), layout)
    if layout is not before and layout.axes:
        dtensor.open_groups(rank, layout)
