"""torch's recurrent layers and cells, sharded by batch. Their weights are replicated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import Function, map_tensors
from ..._runtime.dispatch import Sample, dispatch, rewrite
from ..pointwise.generator import drawn_like
from .entry import batched

State = Tensor | Sequence[Tensor]  # an LSTM's has two parts

_GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}
_CELL = "input: n _, hx: n _, w_ih: _ _, w_hh: _ _, b_ih: _, b_hh: _ -> n _"
_LAYERS = (
    "input: {0} _, hx: _ n _, params: *, has_biases, num_layers, dropout, train, bidirectional, "
    "batch_first -> {0} _, _ n _"
)


def _parts(hx: State) -> Sequence[Tensor]:
    return [hx] if isinstance(hx, Tensor) else hx


def _on_meta(input: Tensor, hx: State, params: Sequence[Tensor], *options: object) -> object:
    """torch's own would go through every time step."""
    parts, is_bidirectional = _parts(hx), bool(options[4])
    tie = sum(t.sum() for t in (input, *parts, *params))  # Backward must reach all of them.
    output = input.new_empty((*input.shape[:2], parts[0].shape[2] * (1 + is_bidirectional)))
    return tuple(t + tie for t in (output, *parts))


def _is_plain(first: bool, /, **named: object) -> bool:
    draws = named["dropout"] and named["train"] and named["num_layers"] != 1
    return named["batch_first"] == first and not draws


def _with_dropout(func: Function, *args: Any, **kwargs: object) -> object:
    """The form for a packed sequence has one more tensor in front. It runs replicated."""
    is_padded = len(args) == 9 and isinstance(args[3], bool) and not kwargs
    return _layer_by_layer(func, *args) if is_padded else NotImplemented


def _layer_by_layer(
    func: Function,
    input: Tensor,
    hx: State,
    params: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> object:
    """A kernel's masks between the layers would depend on the sharding, so they are drawn here."""
    if not (train and dropout and count > 1):
        return NotImplemented
    ways, each, states = 1 + bidirectional, len(params) // count, []
    options = has_biases, 1, 0.0, train, bidirectional, False
    x = input.transpose(0, 1) if batch_first else input
    for i in range(count):
        own = map_tensors(partial(torch.narrow, dim=0, start=i * ways, length=ways), hx)
        x, *state = dispatch(func, (x, own, params[i * each : (i + 1) * each], *options))
        states.append(state)
        if i < count - 1:
            x = x * drawn_like(x, lambda t: torch.dropout(t.fill_(1), dropout, True))
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*states))


for _name, _count in _GATES.items():
    _weights = [Sample(f"{2 * _count} {inputs}") for inputs in (3, 2, "", "")]
    _row, _rows = Sample("n 2"), Sample("1 n 2")
    batched(f"{_name}_cell", _CELL, Sample("n 3"), [_row] * 2 if _count == 4 else _row, *_weights)
    batched(
        _name,
        {
            _LAYERS.format("_ n"): partial(_is_plain, False),
            _LAYERS.format("n _"): partial(_is_plain, True),
        },
        Sample("n 2 3" if _count == 3 else "2 n 3"),
        [_rows] * 2 if _count == 4 else _rows,
        *(_weights, True, 1, 0.0, True, False, _count == 3),
        on_meta=_on_meta,
    )
    _func = getattr(torch, _name)
    rewrite(_func, everywhere=True)(partial(_with_dropout, _func))
