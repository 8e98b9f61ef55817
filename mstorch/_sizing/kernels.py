"""Watching a dry run's kernels: their products, their memory traffic and what they allocate."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .._runtime.base import Args, Function, Kwargs, no_dispatch, tensors_in
from .._runtime.base.torch_private import QuietMode, quick_apply

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "_grouped_mm"}
_SUMS = {"add", "scatter_add", "scatter", "index_add", "index_put"}
_COPIES = {"clone", "_to_copy"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}


class Books(Protocol):
    def allocated(self, size: int, is_sum: bool) -> object:
        """Returns what `freed` is to get."""

    def freed(self, ticket: object) -> None: ...

    def worked(self, flops: int, read: Sequence[Tensor], written: Sequence[Tensor]) -> None: ...


def _flops(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name == "_grouped_mm":
        a, b = inputs[:2]
        return 2 * a.numel() * b.shape[-1]
    if name in _PRODUCTS:
        return 2 * outputs[0].numel() * inputs[-2].shape[-1]
    if name == "convolution":
        return 2 * outputs[0].numel() * inputs[1].shape[1:].numel()
    if name == "convolution_backward":
        return 4 * inputs[0].numel() * inputs[2].shape[1:].numel()
    return 0


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor, *_: object, **__: object) -> Tensor:
    """torch's takes only bfloat16 on meta."""
    groups = offs.shape if a.ndim == b.ndim == 2 else ()
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


class Meter(QuietMode):
    """It lies below the engine and autograd, so it sees shards, and backward too."""

    def __init__(self, books: Books) -> None:
        super().__init__()
        self.books, self.watched = books, list[object]()
        # The engine learns shapes and strides from empty meta tensors, which take no memory in a
        # real run either. One that is written to was meant as a real tensor.
        self.sketches = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = func.__name__.partition(".")[0]
        with no_dispatch():
            result = (_grouped_mm if name == "_grouped_mm" else func)(*args, **(kwargs or {}))
            outputs = [t for t in tensors_in(result) if t.is_meta and t.layout is torch.strided]
            if outputs:
                self._note(name, tensors_in((args, kwargs)), outputs)
        return result

    def _freed(self, ticket: object, _: object) -> None:
        self.books.freed(ticket)

    def _note(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        given = {t.untyped_storage() for t in inputs if t.layout is torch.strided}
        made = dict.fromkeys(t.untyped_storage() for t in outputs)
        new = [storage for storage in made if storage not in given]
        is_copy = name in _COPIES and all(storage in self.sketches for storage in given)
        if is_copy or name in ("empty", "empty_strided"):
            self.sketches.update(new)
            return
        is_write = name.endswith("_") and name not in ("detach_", "squeeze_", "unsqueeze_")
        if is_write:
            new += [storage for storage in made if storage in self.sketches]
            self.sketches.difference_update(new)
        for storage in new:
            ticket = self.books.allocated(storage.nbytes(), name in _SUMS)
            self.watched.append(weakref.ref(storage, partial(self._freed, ticket)))
        if (new or is_write) and "empty" not in name:
            takes_form = name.startswith("new_") or name.endswith("_like")
            read = outputs if name in _LOOKUPS else [] if takes_form else inputs
            self.books.worked(_flops(name, inputs, outputs), read, outputs)


class _Attention(torch.autograd.Function):
    """What a fused kernel keeps and computes. On meta, torch would write out all the scores."""

    @staticmethod
    def forward(ctx: Any, books: Books, is_causal: bool, *inputs: Tensor) -> Tensor:
        query, key, value = inputs[:3]
        *batch, heads, length, _ = query.shape if query.ndim > 2 else (1, *query.shape)
        out = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-3, -2)
        out = out.detach() if query.ndim > 2 else out[0].detach()
        ctx.save_for_backward(*inputs, out, query.new_empty(query.shape[:-1], dtype=torch.float32))
        ctx.books = books
        ctx.flops = (query.numel() + out.numel()) * key.shape[-2] * (2 - is_causal)
        books.worked(ctx.flops, inputs, [out])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with no_dispatch():
            saved = ctx.saved_tensors
            grads = [*map(torch.empty_like, saved[:3])]
            ctx.books.worked(2 * ctx.flops, [grad, *saved], grads)
            ctx.books.worked(ctx.flops // 2, [], grads[:1])  # It computes the scores again.
        return None, None, *grads, *[None] * (len(saved) - 5)


@contextmanager
def metered(books: Books) -> Iterator[None]:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: object,
    ) -> Tensor:
        with no_dispatch():
            masks = [] if attn_mask is None else [attn_mask.to(query.dtype)]
            return quick_apply(_Attention)(books, is_causal, query, key, value, *masks)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
        with Meter(books):
            yield
    finally:
        del library  # That restores torch's own.
