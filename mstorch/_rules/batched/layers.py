"""Layers and losses that treat each sample alone."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import Function
from ..._runtime.dispatch import Sample, dispatch, rewrite
from ..arguments import Rewritten, functions_named
from ..reduction.class_losses import is_legacy
from .entry import batched

_IMAGES, _ROWS = Sample("n c 4 4"), Sample("n 3")

for _dims in (2, 3):
    _sampled = Sample(f"n c {'4 ' * _dims}"), Sample(f"n {'h ' * _dims} {_dims}")
    batched(f"grid_sampler_{_dims}d", "input: n c *, grid: n h * -> n c h *", *_sampled, 0, 1, True)
    batched(
        f"fractional_max_pool{_dims}d fractional_max_pool{_dims}d_with_indices",
        {"input: n c *, _random_samples: n c _ -> n c *": lambda **named: named["_random_samples"]},
        replace(_sampled[0], kind="weights" if _dims == 3 else "real"),  # It has no meta backward.
        2,
        output_size=2,
        _random_samples=Sample(f"n c {_dims}", "fractions"),
    )
for _dims in (1, 2, 3):
    _plane = "2 " * _dims
    batched(
        f"max_unpool{_dims}d",
        "input: ... {0}, indices: ... {0} -> ... *".format("_ " * _dims),
        Sample(f"n c {_plane}"),
        Sample(f"n c {_plane}", "index 4"),
        2,
        may_fail=True,
    )
batched(
    "grid_sample",
    "input: n c *, grid: n h * -> n c h *",
    _IMAGES,
    Sample("n h 2 2"),
    align_corners=False,
)
batched("nn.functional.unfold", "input: ... c _ _ -> ... c _", _IMAGES, 2)
# For the forms that the rules with halos decline, such as antialiasing.
batched("interpolate", "input: n c * -> n c *", _IMAGES, 3, mode="bilinear", antialias=True)
batched("fold", "input: n _ _ -> n *", Sample("n 8 4"), 3, 2)
batched("pixel_shuffle", "input: ... _ h w -> ... _ h w", Sample("n 4 h w"), 2)
batched("pixel_unshuffle", "input: ... c _ _ -> ... c _ _", _IMAGES, 2)
batched("channel_shuffle", "input: n _ ... -> n _ ...", Sample("n 4 h"), 2)
batched(
    "bilinear",
    "input1: ... _, input2: ... _, weight: o _ _, bias: o -> ... o",
    *(_ROWS, _ROWS, Sample("o 3 3"), Sample("o")),
)

# Losses. With a reduction, they are rewritten as the sum or mean of the samples' losses.


def _unreduced(**named: object) -> bool:
    return named.get("reduction") == "none" and not is_legacy(named)


def _reduced(func: Function, /, *args: object, **options: object) -> Rewritten:
    if func is F.ctc_loss and not all(isinstance(arg, Tensor) for arg in args):
        lengths = (n if isinstance(n, Tensor) else torch.tensor(n) for n in args[2:4])
        options.update(zip(("blank", "reduction", "zero_infinity"), args[4:]))
        return dispatch(func, (*args[:2], *lengths), options)
    reduction = options.get("reduction")
    if reduction not in ("sum", "mean") or is_legacy(options):
        return NotImplemented
    losses = dispatch(func, args, {**options, "reduction": "none"})
    if func is F.ctc_loss and reduction == "mean":
        losses = losses / torch.as_tensor(args[3]).to(losses.device, losses.dtype).clamp(min=1)
    return dispatch(torch.sum if reduction == "sum" else torch.mean, (losses,))


def _loss(name: str, forms: str, *args: object, **options: Any) -> None:
    (func,) = functions_named(name := f"nn.functional.{name}")
    batched(name, dict.fromkeys(forms.split("|"), _unreduced), *args, reduction="none", **options)
    rewrite(func)(partial(_reduced, func))


def _of_rows(input: Tensor, *_: object, **__: object) -> Tensor:
    return input.sum(-1)


_loss("margin_ranking_loss", "input1: ..., input2: ..., target: ... -> ...", *[Sample("a b")] * 3)
_loss(
    "multi_margin_loss",
    "input: n _, target: n, weight: _ -> n",
    *(_ROWS, Sample("n", "index 3")),
    on_meta=_of_rows,
    may_fail=True,
)
_loss(
    "multilabel_margin_loss",
    "input: n _, target: n _ -> n",
    *(_ROWS, Sample("n 3", "index 3")),
    on_meta=_of_rows,
    may_fail=True,
)
_loss(
    "ctc_loss",
    "log_probs: _ n _, targets: n _, input_lengths: n, target_lengths: n -> n",
    *(Sample("6 n 4"), Sample("n 2", "index 3"), Sample("n", "index 7"), Sample("n", "index 3")),
    blank=3,
    zero_infinity=True,
    on_meta=lambda log_probs, *_, **__: log_probs.sum((0, 2)),
    may_fail=True,
)
