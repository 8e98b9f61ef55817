"""Connectionist temporal classification with sparse labels and the last class as the blank."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator, user_line
from ..._runtime.dispatch import Rule, Sample, declare, example
from ..._sharding.signature import parse


def dense_labels(
    places: Tensor, values: Tensor, lengths: Tensor, steps: int, blank: int, *flags: bool
) -> tuple[Tensor, Tensor]:
    """A row of labels for each sequence, and how many it has. Blanks only pad."""
    collapses, ignores_longer = flags
    if values.is_meta:
        return values.new_empty((len(lengths), steps)).long(), lengths.long()
    rows, values = places[:, 0].long(), values.long()
    kept = values < blank
    if collapses:
        kept[1:] &= (values[1:] != values[:-1]) | (rows[1:] != rows[:-1])
    is_ordered = (rows.diff() >= 0).all() & (rows >= 0).all() & (rows < len(lengths)).all()
    if not (is_ordered & (values >= 0).all() & (lengths >= 0).all() & (lengths <= steps).all()):
        raise ValueError(
            f"CTCLoss at {user_line()} needs labels of at least 0, listed in the order of the "
            f"{len(lengths)} sequences, and lengths from 0 to {steps}."
        )
    rows, values = rows[kept], values[kept]
    counts = torch.bincount(rows, minlength=len(lengths))
    if not ignores_longer and (counts > lengths).any():
        raise ValueError(
            f"CTCLoss at {user_line()} has a sequence with more labels than steps. "
            "With ignore_longer_outputs_than_inputs=True its loss is 0."
        )
    columns = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    labels = values.new_zeros((len(lengths), steps + 1))
    labels[rows, columns.clamp(max=steps)] = values
    # A sequence that is too short counts as one without steps or labels, whose loss is 0.
    return labels[:, :steps].contiguous(), counts.masked_fill(counts > lengths, -1)


def ctc(logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's loss, and its gradient."""
    if logits.is_meta or not logits.numel():
        return logits.sum((0, 2)), torch.zeros_like(logits)
    with torch.inference_mode(False), torch.enable_grad():
        x = logits.detach().to(accumulator(logits.dtype), copy=True).requires_grad_()
        sizes = lengths.long().masked_fill(counts < 0, 0), counts.clamp(min=0)
        loss = F.ctc_loss(x.log_softmax(-1), labels.clone(), *sizes, x.shape[-1] - 1, "none")
        (grad,) = torch.autograd.grad(loss.sum(), x)
    # Labels that no path can spell have an infinite loss, and no gradient.
    grad = grad.masked_fill(loss.isinf()[:, None], 0).to(logits.dtype)
    return loss.detach().to(grad.dtype) + (grad * (logits - logits.detach())).sum((0, 2)), grad


_COUNTS, _LENGTHS = Sample("n", "index 3"), Sample("n", "index 7")

declare(
    [ctc],
    Rule(
        lambda *tensors: parse("t n c, n l, n, n -> n, t n c", [t.shape for t in tensors], "t c l"),
        [example(ctc, Sample("6 n 4"), Sample("n 2", "index 3"), _COUNTS, _LENGTHS)],
        strides="contiguous",
    ),
)
