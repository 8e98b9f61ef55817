"""Fused attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..._missing import NotOffered
from ..._rules.linalg import flash_attention as rule
from ..._runtime.base import StrategyError, no_dispatch, tensors_in
from ..._runtime.dispatch import dispatch
from ..._runtime.state import Rank, current
from ..._runtime.tensor import Pending, placeholder, tag
from ..._sharding.arrange import Counts, Malformed, check_counts
from ..._sharding.layout import Shape
from ..._sharding.named import as_counts
from ...common.tensor import Tensor
from .._arguments import at, choice, ints, within
from .._types import Result, Sizes
from ..primitive import Primitive

__all__ = ["FlashAttentionScore"]

_ALL = 2147483647
_ORDERS = "BSH", "BNSD", "SBH", "BSND", "TND", "TH"
_DEFAULT, _FULL_MASK, _CAUSAL, _CAUSAL_FROM_END, _BAND, _PREFIX = range(6)


@dataclass(frozen=True)
class _ByQuery:
    """The rule takes the queries' entry, and finds the others from it."""

    entry: tuple[int, ...]

    def __call__(self, shapes: Sequence[Shape], world: int) -> Counts:
        return self.entry, *((1,) * len(shape) for shape in shapes[1:])


class _OnDemand(Pending):
    """A result that most programs throw away, and that would cost as much as the attention."""

    def __init__(self, compute: Callable[[], Sequence[torch.Tensor]], index: int) -> None:
        self.compute, self.index = compute, index

    def resolve(self, rank: Rank, tensor: Any, wanted: Any) -> torch.Tensor:
        return self.compute()[self.index]


class FlashAttentionScore(Primitive):
    """`softmax(scale_value * (query @ key.T + real_shift)) @ value`, on torch's fused attention.

    `attn_mask` is nonzero where a key is hidden. Returns each query's largest score and its sum of
    exponentials (eight times each), an unused zero, and the attention.
    """

    def __init__(
        self,
        head_num: int,
        keep_prob: float = 1.0,
        scale_value: float = 1.0,
        pre_tokens: int = _ALL,
        next_tokens: int = _ALL,
        inner_precise: int = 0,
        input_layout: str = "BSH",
        sparse_mode: int = 0,
    ) -> None:
        super().__init__()
        (self.head_num,) = ints(self, "head_num", head_num, 1)
        self.keep_prob = within(self, "keep_prob", keep_prob, 1e-30, 1)
        self.scale_value, self.inner_precise = float(scale_value), inner_precise
        self.pre_tokens, self.next_tokens = int(pre_tokens), int(next_tokens)
        self.input_layout = choice(self, "input_layout", input_layout, _ORDERS)
        self.sparse_mode = choice(self, "sparse_mode", sparse_mode, range(9))
        if sparse_mode > _PREFIX:
            raise NotOffered(f"{at(self)} has sparse_mode {sparse_mode}, and only 0 to 5 work.")

    def _shard(self, counts: Any, out_counts: Any = None, line: str = "") -> Any:
        if counts == () or (out_counts is not None and len(out_counts) != 4):
            raise StrategyError(f"{at(self)} needs a tuple for each input, and for 4 outputs.")
        leading = counts and _ByQuery(as_counts(counts[0]))
        super()._shard(leading, out_counts and out_counts[3:], line)
        self.in_strategy, self.out_strategy = counts, out_counts
        return self

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        real_shift: torch.Tensor | None = None,
        drop_mask: torch.Tensor | None = None,
        padding_mask: None = None,
        attn_mask: torch.Tensor | None = None,
        prefix: Sizes | None = None,
        actual_seq_qlen: Sizes | None = None,
        actual_seq_kvlen: Sizes | None = None,
    ) -> tuple[Result, Result, Result, Result]:
        lists = [
            t if t is None or isinstance(t, torch.Tensor) else Tensor(t)
            for t in (prefix, actual_seq_qlen, actual_seq_kvlen)
        ]
        extras = rule.Extras(real_shift, drop_mask, attn_mask, *lists)
        self._check(extras, padding_mask)
        self._check_strategy([query, key, value, *extras[:3]], lists)
        form = self._form(attn_mask is not None)
        # In these modes the mask is only a token, from which Ascend copies its triangles.
        if self.sparse_mode in (_CAUSAL, _CAUSAL_FROM_END, _BAND):
            extras = extras._replace(hidden=None)
        extras = extras if self.sparse_mode == _PREFIX else extras._replace(prefix=None)
        out = self._run(rule.flash_attention, query, key, value, form, *extras)
        top, total = _statistics(query, key, form, extras._replace(kept=None))
        return top, total, out.new_zeros((1,)), out

    def _form(self, is_masked: bool) -> rule.FlashForm:
        mode, band = self.sparse_mode, [self.pre_tokens, self.next_tokens]
        limits: list[int | None] = [None, None if mode <= _FULL_MASK else 0]
        if mode == _BAND or (mode == _DEFAULT and is_masked):
            limits = [n if n < _ALL else None for n in band]
        constants = self.input_layout, self.head_num, self.scale_value, self.keep_prob
        return rule.FlashForm(*constants, limits[0], limits[1], mode > _CAUSAL)

    def _check(self, extras: rule.Extras, padding_mask: object) -> None:
        mode, is_packed = self.sparse_mode, "T" in self.input_layout
        shift, kept, hidden, prefix, *ends = (t is not None for t in extras)
        is_ring = self.attrs.get("enable_ring_attention") or self.attrs.get("enable_flash_sp")
        explicit = hidden and mode not in (_CAUSAL, _CAUSAL_FROM_END, _BAND)
        lacking = {
            "padding_mask": padding_mask is not None,
            "ring attention with no attn_mask, which reorders the sequence": is_ring and not hidden,
            "actual_seq_qlen outside the layouts TND and TH": any(ends) and not is_packed,
            "real_shift, drop_mask or an uncompressed attn_mask for sequences laid end to end": (
                is_packed and (shift or kept or explicit)
            ),
        }
        needed = {
            f"attn_mask in sparse_mode {mode}": mode != _DEFAULT and not hidden,
            "prefix in sparse_mode 5": mode == _PREFIX and not prefix,
            "actual_seq_qlen and actual_seq_kvlen": is_packed and not all(ends),
            "a keep_prob below 1 for its drop_mask": kept and self.keep_prob == 1,
            "a drop_mask of uint8": kept and extras.kept.dtype != torch.uint8,
        }
        if what := next(filter(lacking.get, lacking), None):
            raise NotOffered(f"{at(self)} does not take {what}.")
        if what := next(filter(needed.get, needed), None):
            raise ValueError(f"{at(self)} needs {what}.")

    def _check_strategy(self, inputs: list[Any], lists: list[Any]) -> None:
        """The lists of lengths need no entries."""
        if self._strategy and current().config.global_view:
            counts = tuple(map(as_counts, self.in_strategy))
            ranks = [t.ndim for t in tensors_in(inputs)]
            ranks += [1] * min(len(tensors_in(lists)), len(counts) - len(ranks))
            try:
                check_counts(counts, ranks)
            except Malformed as why:
                raise StrategyError(
                    f"{at(self)} cannot use {counts}.\n{why}\n"
                    f"The strategy was set at {self._strategy.line}."
                ) from None


def _statistics(query: Any, key: Any, form: rule.FlashForm, extras: rule.Extras) -> Sequence[Any]:
    @cache
    def compute() -> list[torch.Tensor]:
        both = dispatch(rule.softmax_statistics, (query, key, form, *extras))
        return [dispatch(torch.Tensor.float, (t,)) for t in both]

    rank = current()
    # Outside a step, one rank alone might ask for them later, and wait for the others.
    if rank.step is None and rank.world > 1:
        return compute()
    q = rule.sizes_of(tuple(query.shape), form, heads=form.heads)
    rows = (q.length, q.heads) if "T" in form.order else q[:3]
    with no_dispatch():
        shape = (*rows, rule.STATISTICS)
        handles = [tag(placeholder(shape, torch.float32, query.device), None) for _ in range(2)]
    for index, handle in enumerate(handles):
        handle._pending = _OnDemand(compute, index)
    return handles
