"""For a dry run, in place of kernels that refuse meta tensors: the same shapes and gradients."""

import torch
from torch import Tensor

from ..base import Function


def _grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch's takes only bfloat16 on meta, although its kernels take more."""
    if mat_a.ndim != mat_b.ndim:
        out = mat_a @ mat_b[0] if mat_a.ndim == 2 else mat_a[0] @ mat_b
    else:
        out = mat_a @ mat_b
    if offs is not None and mat_a.ndim == mat_b.ndim == 2:
        out = out.repeat(offs.shape[0], 1, 1)
    return out.to(out_dtype or out.dtype)


def _ctc_loss(log_probs: Tensor, *args: object, **kwargs: object) -> Tensor:
    losses = log_probs.exp().sum((0, -1))
    reduction = args[4] if args[4:] else kwargs.get("reduction", "mean")
    return losses if reduction in ("none", 0) else losses.sum()


SKETCHES: dict[str, Function] = {
    "grouped_mm": _grouped_mm,
    "_grouped_mm": _grouped_mm,
    "ctc_loss": _ctc_loss,
}
