"""Layers of `torch.nn.functional`: bags of embeddings, and those that torch writes in Python."""

from __future__ import annotations

from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import Function
from ..._runtime.dispatch import dispatch
from ..._runtime.state import current
from ..arguments import Rewritten, body_of, composed, functions_named
from ..indexing.entries import Address, scattered_sums
from ..indexing.lookup import Form, is_vocabulary, lookup
from ..pointwise.generator import drawn_like
from ..reduction.class_losses import is_legacy

_IN_PYTHON = """softmin local_response_norm lp_pool1d lp_pool2d lp_pool3d gumbel_softmax
    gaussian_nll_loss multilabel_soft_margin_loss triplet_margin_with_distance_loss
    linear_cross_entropy unravel_index"""
_SELU_FLOOR = 1.7580993408473766  # less its sign, the value of `selu` at minus infinity


def _triplet_margin_loss(
    *tensors: Tensor, p: float, eps: float, margin: float, swap: bool, **options: str
) -> Rewritten:
    if is_legacy(options):
        return NotImplemented
    return F.triplet_margin_with_distance_loss(
        *tensors,
        distance_function=lambda a, b: torch.pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=options["reduction"],
    )


def _cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, *, margin: float, **options: str
) -> Rewritten:
    if is_legacy(options) or not input1.ndim == input2.ndim == target.ndim + 1 <= 2:
        return NotImplemented
    squares = [torch.sum(x * x, -1) + 1e-12 for x in (input1, input2)]
    cosine = torch.sum(input1 * input2, -1) / torch.sqrt(squares[0] * squares[1])
    apart = torch.where(target == -1, torch.clamp_min(cosine - margin, 0), 0)
    losses, reduction = torch.where(target == 1, 1 - cosine, apart), options["reduction"]
    return losses if reduction == "none" else getattr(torch, reduction)(losses)


def _one_hot(input: Tensor, num_classes: int = -1) -> Rewritten:
    is_open = num_classes == -1 and input.numel() and input.dtype == torch.int64
    return F.one_hot(input, max(int(torch.max(input)), 0) + 1) if is_open else NotImplemented


def _fractional_pool(
    func: Function, dims: int, input: Tensor, *args: object, **options: object
) -> object:
    """torch draws a number for each plane and dimension."""
    if options.get("_random_samples") is not None or input.ndim != dims + 2:
        return NotImplemented
    samples = drawn_like(input.new_empty((*input.shape[:2], dims)), Tensor.uniform_)
    return dispatch(func, (input, *args), {**options, "_random_samples": samples})


def _affine_grid(theta: Tensor, size: list[int], align_corners: bool | None = None) -> Rewritten:
    dims = len(size) - 2
    if tuple(theta.shape) != (size[0], dims, dims + 1):
        return NotImplemented
    same = torch.eye(dims, dims + 1, dtype=theta.dtype, device=theta.device)[None]
    places = F.pad(F.affine_grid(same, [1, *size[1:]], align_corners)[0], (0, 1), value=1)
    return torch.einsum("...k,nik->n...i", places, theta)


def _alpha_dropout(
    is_by_channel: bool, input: Tensor, p: float, training: bool, inplace: bool
) -> Rewritten:
    if not training or p == 0:
        return input if 0 <= p <= 1 else NotImplemented
    if not 0 < p < 1 or input.ndim < 2 * is_by_channel:
        return NotImplemented
    like = input.detach()
    if is_by_channel and input.ndim > 2:
        like = like.new_empty((*like.shape[:2], *[1] * (like.ndim - 2)))
    kept = drawn_like(like, lambda t: t.bernoulli_(1 - p))
    scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    out = input * (kept * scale) + (kept + (p - 1)) * (_SELU_FLOOR * scale)
    return input.copy_(out) if inplace else out


def _normal(
    mean: Tensor | float, std: Tensor | float = 1.0, *, generator: torch.Generator | None = None
) -> Rewritten:
    """As in torch, the gradients are zeros."""
    if not current().is_dry_run and not torch.all(torch.as_tensor(std) >= 0):
        return NotImplemented
    like = torch.mul(mean, std).contiguous()
    noise = drawn_like(like, lambda t: t.normal_(generator=generator))
    return torch.where(like.new_zeros((), dtype=torch.bool), like, (noise * std + mean).detach())


def _sums_by_offset(entries: Tensor, offsets: Tensor, has_end: bool) -> Tensor:
    """The sums of the runs of entries that start at the offsets."""
    steps = torch.arange(len(entries), dtype=offsets.dtype, device=entries.device)
    bags = torch.bucketize(steps, offsets, right=True) - 1
    shape = len(offsets), *entries.shape[1:]
    sums = dispatch(scattered_sums, (bags, entries, Address(wraps=False), shape), name="bag")
    return sums[:-1] if has_end else sums


def _fits_bags(input: Tensor, offsets: Tensor | None, mode: str, weights: Tensor | None) -> bool:
    has_bags = input.ndim == 2 if offsets is None else input.ndim == offsets.ndim == 1
    are_valid = weights is None or (mode == "sum" and weights.shape == input.shape)
    modes = ("sum", "mean", "max") if offsets is None else ("sum", "mean")
    return has_bags and are_valid and mode in modes and input.numel() > 0


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    *,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    **options: float,
) -> Rewritten:
    """A lookup and a sum, so that the table may be sharded too."""
    is_ids = input.dtype in (torch.int32, torch.int64) and weight.ndim == 2
    if scale_grad_by_freq or not (is_ids and _fits_bags(input, offsets, mode, per_sample_weights)):
        return NotImplemented
    if is_vocabulary(weight, input) and options["max_norm"] is None:
        # `embedding` would sum a row for each id. Bags repeat theirs, so each goes only once.
        form = Form(sparse=bool(options["sparse"]), outside="raise")
        rows = dispatch(lookup, (weight, input, form))
    else:
        rows = dispatch(F.embedding, (input, weight), options)
    counted = (input != (-1 if padding_idx is None else padding_idx % len(weight)))[..., None]
    if mode == "max":
        best = torch.max(torch.where(counted, rows, -torch.inf), 1).values
        return torch.where(torch.any(counted, 1), best, 0)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[..., None]
    rows = rows if padding_idx is None else torch.where(counted, rows, 0)

    def sums(x: Tensor) -> Tensor:
        return (
            torch.sum(x, 1) if offsets is None else _sums_by_offset(x, offsets, include_last_offset)
        )

    return sums(rows) if mode == "sum" else sums(rows) / sums(counted.long()).clamp(min=1)


for _dims, _suffix in product((2, 3), ("", "_with_indices")):
    _name = f"fractional_max_pool{_dims}d{_suffix}"
    composed({_name: partial(_fractional_pool, getattr(F, _name), _dims)})
composed({name: body_of(func) for name in _IN_PYTHON.split() for func in functions_named(name)})
composed(
    {
        "nn.functional.triplet_margin_loss": _triplet_margin_loss,
        "nn.functional.cosine_embedding_loss": _cosine_embedding_loss,
        "one_hot": _one_hot,
        "affine_grid": _affine_grid,
        "nn.functional.alpha_dropout": partial(_alpha_dropout, False),
        "nn.functional.feature_alpha_dropout": partial(_alpha_dropout, True),
        "nn.functional.embedding_bag": _embedding_bag,
        "normal": _normal,
    }
)
