"""Tensors that hold no data until a rank knows which shard of them it needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._sharding.layout import Box, Layout, Shape
from .rank import Rank
from .shard import Pending, home, lasting, replace_data, tag, whole_shape
from .torch_private import no_dispatch

# Fills its first argument with one box of the whole value: (out, box, whole shape, token).
Fill = Callable[[torch.Tensor, Box, Shape, int], None]


def placeholder(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One element that poses as a tensor. Unlike a meta tensor, it can become real in place."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape).detach()


@dataclass(frozen=True)
class Lazy(Pending):
    """An initializer that has not run. Its token is kept on the tensor."""

    fill: Fill

    def draw(self, tensor: Any, box: Box, device: torch.device) -> torch.Tensor:
        out = lasting([s.stop - s.start for s in box], tensor.dtype, device)
        if out.numel():
            self.fill(out, box, whole_shape(tensor), tensor._token or 0)
        return out

    def settle(self, rank: Rank, tensor: Any, wanted: Layout | None) -> Any:
        box = tuple(slice(0, n) for n in whole_shape(tensor))
        with torch.inference_mode(False), torch.no_grad():
            replace_data(tensor, self.draw(tensor, box, home(rank, tensor)), None)
        return tensor


def lazy_tensor(rank: Rank, shape: Shape, dtype: torch.dtype, fill: Fill, token: int | None) -> Any:
    tensor = tag(placeholder(shape, dtype, rank.device), None)
    tensor._pending, tensor._token = Lazy(fill), token
    return tensor


def allocate(rank: Rank, tensor: Any) -> None:
    """Give a meta tensor room for this rank's shard, not yet filled. It stays the same object."""
    with no_dispatch(), torch.inference_mode(False):
        room = lasting(tensor.shape, tensor.dtype, rank.device).requires_grad_(tensor.requires_grad)
        room.__class__ = type(tensor)
        vars(room).update(vars(tensor))
        torch.utils.swap_tensors(tensor, room)
