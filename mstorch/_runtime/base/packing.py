"""Many tensors into one buffer and back, in a number of kernels that does not grow with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .torch_private import copy_list, shares_storage

Pieces = Sequence[Tensor]


def joined(pieces: Pieces) -> Tensor | None:
    """A flat view of the pieces, if they lie one after the other in memory."""
    filled = [piece for piece in pieces if piece.numel()] or [pieces[0].new_empty(0)]
    first = filled[0]
    start = end = int(first.storage_offset())
    for piece in filled:
        follows = piece is first or shares_storage(piece, first)
        if not (follows and piece.storage_offset() == end and piece.is_contiguous()):
            return None
        end += piece.numel()
    return first.as_strided((end - start,), (1,))


def stacked(pieces: Pieces) -> Tensor | None:
    """A view of the pieces along a new first dimension, if they are alike and evenly spaced."""
    first, start = pieces[0], int(pieces[0].storage_offset())
    step = int(pieces[1].storage_offset()) - start if pieces[1:] else 0
    for i, piece in enumerate(pieces[1:], 1):
        place = piece.shape, piece.stride(), piece.storage_offset()
        if place != (first.shape, first.stride(), start + i * step):
            return None
        if step < 0 or not (first.numel() and shares_storage(piece, first)):
            return None
    return first.as_strided((len(pieces), *first.shape), (step, *first.stride()))


def packed(pieces: Pieces) -> Tensor:
    """The pieces' elements in one contiguous vector, which may share their memory."""
    if (flat := joined(pieces)) is not None:
        return flat
    if (stack := stacked(pieces)) is not None:
        return stack.clone(memory_format=torch.contiguous_format).view(-1)
    return torch.cat([piece.reshape(-1) for piece in pieces])


def views_like(flat: Tensor, pieces: Pieces) -> list[Tensor]:
    parts = flat.split([piece.numel() for piece in pieces])
    return [part.view(piece.shape) for part, piece in zip(parts, pieces)]


def unpack(flat: Tensor, places: Pieces) -> None:
    """Fill the places from what `packed` would give for them."""
    if (stack := stacked(places)) is not None:
        stack.copy_(flat.view(stack.shape))
    else:
        copy_all(places, views_like(flat, places))


def copy_all(targets: Pieces, sources: Pieces) -> None:
    """One strided pair would make CUDA's list kernel copy all pairs one by one."""
    plain: list[tuple[Tensor, Tensor]] = []
    for target, source in zip(targets, sources):
        if target.is_cuda and target.numel() and target.is_contiguous() and source.is_contiguous():
            plain.append((target.view(-1), source.view(-1)))
        elif target.numel():
            target.copy_(source)
    if plain:
        copy_list(*zip(*plain))
