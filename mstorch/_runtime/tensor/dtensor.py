"""DTensor, the form in which sharded tensors enter and leave. It is imported on demand."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from ..._sharding.layout import Axes, Cut, Layout, matrix_axes, members
from ..base import ParallelError, no_dispatch, torch_private, user_line
from ..state import Rank, require_world
from .sharded import Role, ShardedTensor, alias, layout_of, tag

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement


class _DeviceMeshes(dict[tuple[int, ...], "DeviceMesh"]):
    """By shape."""


def _nested_chunks(length: int, axes: Axes) -> Cut:
    cut = Cut.even(length)
    for axis in axes:
        cut = cut.refined((axis,))
    return cut


def _unlike_shard(layout: Layout) -> int | None:
    """A dimension whose blocks are not those of DTensor's `Shard`, if there is one."""
    for dim, cut in enumerate(layout.cuts):
        if cut != _nested_chunks(layout.shape[dim], tuple(sorted(cut.axes, reverse=True))):
            return dim
    return None


def placements(layout: Layout) -> tuple[Placement, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    if (dim := _unlike_shard(layout)) is not None:
        raise ParallelError(
            f"The tensor at {user_line()} has dimension {dim} split at {layout.cuts[dim].bounds}, "
            "which DTensor placements cannot describe. Use .sharding, to_local() or full_tensor()."
        )
    roles: dict[object, Placement] = dict.fromkeys(layout.partial, Partial())
    roles |= {axis: Shard(dim) for dim, cut in enumerate(layout.cuts) for axis in cut.axes}
    return tuple(roles.get(axis, Replicate()) for axis in layout.mesh_axes)


def open_groups(rank: Rank, layout: Layout) -> list[torch.distributed.ProcessGroup]:
    """torch's groups along the layout's mesh axes. `state_dict` must find them open already."""
    groups = (rank.transport.process_group(members((a,), rank.index)) for a in layout.mesh_axes)
    return [group for group in groups if group is not None] if layout.world == rank.world else []


def device_mesh(rank: Rank, layout: Layout) -> DeviceMesh:
    """The mesh of `placements`."""
    from torch.distributed.device_mesh import DeviceMesh

    shape, kind, known = layout.device_matrix, rank.device.type, rank.caches[_DeviceMeshes]
    if shape not in known:
        if not (groups := open_groups(rank, layout)):
            ranks = torch.arange(layout.world, device="cpu").view(shape)
            return torch_private.unconnected_mesh(kind, ranks, rank.index)
        if len(groups) == 1:
            known[shape] = DeviceMesh.from_group(groups[0], kind)
        else:
            ranks = torch.tensor(rank.transport.global_ranks, device="cpu").view(shape)
            names = tuple(f"axis{i}" for i in range(len(groups)))
            known[shape] = DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=names)
    return known[shape]


def exportable(rank: Rank, layout: Layout) -> bool:
    connected = rank.mesh.process_group is not None and layout.world == rank.world
    return connected and _unlike_shard(layout) is None


def to_dtensor(rank: Rank, shard: Tensor, layout: Layout) -> DTensor:
    """A DTensor that shares memory and gradient with a plain shard."""
    from torch.distributed.tensor import DTensor

    roles = placements(layout)
    if not exportable(rank, layout):
        raise ParallelError(
            f"to_dtensor() at {user_line()} needs a process group of {layout.world} ranks. "
            "Start the program with torchrun and call init()."
        )
    like, mesh = torch.empty(layout.shape, device="meta"), device_mesh(rank, layout)
    return DTensor.from_local(shard, mesh, roles, shape=like.shape, stride=like.stride())


def saved(rank: Rank, tensor: Tensor) -> Tensor:
    """An entry of a `state_dict`: a DTensor that shares the memory, where that is possible."""
    if (layout := layout_of(tensor)) and exportable(rank, layout):
        with no_dispatch():
            return to_dtensor(rank, alias(tensor), layout)
    if isinstance(tensor, ShardedTensor):
        tensor._state.role = Role.EXPORTED
    return tensor


def adopt(rank: Rank, tensor: Tensor) -> Tensor:
    """A DTensor as a tensor of ours that shares its memory; any other tensor as it is."""
    module = sys.modules.get("torch.distributed.tensor")
    is_dtensor = issubclass(type(tensor), getattr(module, "DTensor", ()))
    return _from_dtensor(rank, cast("DTensor", tensor)) if is_dtensor else tensor


def _from_dtensor(rank: Rank, tensor: DTensor) -> Tensor:
    from torch.distributed.tensor import Replicate, Shard

    if rank.mesh.is_process:
        require_world(rank)
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if mesh.size() != rank.world:
        raise ParallelError(
            f"The DTensor at {user_line()} lives on {mesh.size()} of {rank.world} ranks. "
            "Give it a mesh over all of them, or pass its full_tensor()."
        )
    in_order = mesh.mesh.flatten().tolist() == list(rank.transport.global_ranks)
    plain = [p if in_order and type(p) is Shard else Replicate() for p in tensor.placements]
    if plain != list(tensor.placements):
        tensor = tensor.redistribute(placements=plain)
    cuts = [Cut.even(length) for length in shape]
    for role, axes in zip(plain, matrix_axes(mesh.shape)):
        if isinstance(role, Shard):
            cuts[role.dim] = cuts[role.dim].refined(axes)
    return tag(alias(tensor.to_local()), Layout(rank.world, cuts))
