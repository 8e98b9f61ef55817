"""DTensor, the form in which cut tensors enter and leave. It is imported only when asked for."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._sharding.layout import Axes, Cut, Layout, matrix_axes
from .errors import ParallelError, user_line
from .process import require_world
from .rank import Rank
from .shard import Shard, alias, layout_of, tag
from .torch_private import no_dispatch, unconnected_mesh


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


def placements(layout: Layout) -> tuple[Any, ...]:
    from torch.distributed.tensor import Partial, Replicate
    from torch.distributed.tensor import Shard as Along

    if (dim := _unlike_shard(layout)) is not None:
        raise ParallelError(
            f"The tensor at {user_line()} has dimension {dim} cut at {layout.cuts[dim].bounds}, "
            "which DTensor placements cannot describe. Use .sharding, to_local() or full_tensor()."
        )
    roles: dict[Any, Any] = dict.fromkeys(layout.partial, Partial())
    roles |= {axis: Along(dim) for dim, cut in enumerate(layout.cuts) for axis in cut.axes}
    return tuple(roles.get(axis, Replicate()) for axis in layout.mesh_axes)


def device_mesh(rank: Rank, layout: Layout) -> Any:
    """The mesh of `placements`. Its groups are open already if a parameter has this layout."""
    from torch.distributed.device_mesh import DeviceMesh

    shape, kind = layout.device_matrix, rank.device.type
    if shape not in rank.meshes:
        ranks = torch.arange(layout.world, device="cpu").view(shape)
        groups = [rank.transport.process_group((axis,)) for axis in layout.mesh_axes]
        if layout.world != rank.world or groups[0] is None:
            return unconnected_mesh(kind, ranks, rank.index)
        if len(groups) == 1:
            rank.meshes[shape] = DeviceMesh.from_group(groups[0], kind)
        else:
            names = tuple(f"axis{i}" for i in range(len(groups)))
            rank.meshes[shape] = DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=names)
    return rank.meshes[shape]


def exportable(rank: Rank, layout: Layout) -> bool:
    connected = rank.process_group is not None and layout.world == rank.world
    return connected and _unlike_shard(layout) is None


def to_dtensor(rank: Rank, shard: torch.Tensor, layout: Layout) -> Any:
    """A DTensor that shares memory and gradient with a plain shard."""
    from torch.distributed.tensor import DTensor

    roles = placements(layout)
    if not exportable(rank, layout):
        raise ParallelError(
            f"to_dtensor() at {user_line()} needs a process group of {layout.world} ranks. "
            "Start the program with torchrun and call init()."
        )
    whole = torch.empty(layout.shape, device="meta")
    mesh = device_mesh(rank, layout)
    return DTensor.from_local(shard, mesh, roles, shape=whole.shape, stride=whole.stride())


def saved(rank: Rank, tensor: Any) -> Any:
    """An entry of a `state_dict`: a DTensor that shares the memory, where that is possible."""
    if (layout := layout_of(tensor)) and exportable(rank, layout):
        with no_dispatch():
            return to_dtensor(rank, alias(tensor), layout)
    if isinstance(tensor, Shard):
        vars(tensor)["_saves_plain"] = True
    return tensor


def adopt(rank: Rank, tensor: Any) -> Any:
    """A DTensor as a tensor of ours that shares its memory; any other tensor as it is."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not issubclass(type(tensor), getattr(module, "DTensor", ())):
        return tensor
    if rank.is_process:
        require_world(rank)
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if mesh.size() != rank.world:
        raise ParallelError(
            f"The DTensor at {user_line()} lives on {mesh.size()} of {rank.world} ranks. "
            "Give it a mesh over all of them, or pass its full_tensor()."
        )
    in_order = mesh.mesh.flatten().tolist() == list(range(rank.world))
    plain = [
        role if in_order and type(role) is module.Shard else module.Replicate()
        for role in tensor.placements
    ]
    if plain != list(tensor.placements):
        tensor = tensor.redistribute(placements=plain)
    cuts = [Cut.even(length) for length in shape]
    for role, axes in zip(plain, matrix_axes(mesh.shape)):
        if role.is_shard():
            cuts[role.dim] = cuts[role.dim].refined(axes)
    return tag(alias(tensor.to_local()), Layout(rank.world, cuts))
