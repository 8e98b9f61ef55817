"""Recurrent kernels, and other operators on sequences. The batch can stay sharded."""

from __future__ import annotations

from functools import reduce
from itertools import chain
from math import prod
from typing import Any

import torch

from ..._missing import NotOffered
from ..._rules.reduction.ctc import ctc, dense_labels
from ..._runtime.base import ShapeError, tensors_in
from ..._runtime.dispatch import dispatch
from ...common._methods import reversed_sequences
from .._arguments import at, choice, shape_of, within
from .._types import Result, Sizes
from ..primitive import Primitive
from ._arguments import composed, placed

__all__ = ["LSTM", "CTCLoss", "DynamicGRUV2", "DynamicRNN", "ReverseSequence"]


def _only(owner: Primitive, **options: tuple[object, object]) -> None:
    """Each option has its value, and the only one that is implemented."""
    for name, (value, offered) in options.items():
        if value is not offered and (offered is None or value != offered):
            raise NotOffered(f"{at(owner)} takes only {name}={offered!r}.")


def _alike(*tensors: Any) -> list[Any]:
    """In the widest of their types. Ascend's kernels mix float16 with a float32 state."""
    dtype = reduce(torch.promote_types, (t.dtype for t in tensors_in(tensors)))
    return [t if t is None else t.to(dtype) for t in tensors]


def _one_layer(state: torch.Tensor) -> torch.Tensor:
    return torch.squeeze(state, 0) if state.ndim == 3 else state


class ReverseSequence(Primitive):
    """Reverses the first `seq_lengths[i]` steps of each sequence `i`."""

    def __init__(self, seq_dim: int, batch_dim: int = 0) -> None:
        super().__init__()
        self.seq_dim, self.batch_dim = seq_dim, batch_dim

    def __call__(self, x: torch.Tensor, seq_lengths: Sizes) -> Result:
        dims = self.seq_dim, self.batch_dim
        return composed(self, lambda x, ends: reversed_sequences(x, ends, *dims), x, seq_lengths)


class CTCLoss(Primitive):
    """Each sequence's CTC loss and its gradient, from logits whose last class is the blank.

    Label `labels_values[i]` belongs to sequence `labels_indices[i, 0]`.
    """

    def __init__(
        self,
        preprocess_collapse_repeated: bool = False,
        ctc_merge_repeated: bool = True,
        ignore_longer_outputs_than_inputs: bool = False,
    ) -> None:
        super().__init__()
        _only(self, ctc_merge_repeated=(ctc_merge_repeated, True))
        self._flags = preprocess_collapse_repeated, ignore_longer_outputs_than_inputs

    def __call__(
        self,
        x: torch.Tensor,
        labels_indices: torch.Tensor,
        labels_values: torch.Tensor,
        sequence_length: torch.Tensor,
    ) -> tuple[Result, Result]:
        steps, batch, classes = shape_of(self, x, 3)
        shapes = [tuple(t.shape) for t in (labels_indices, labels_values, sequence_length)]
        if shapes != [(count := labels_values.numel(), 2), (count,), (batch,)]:
            raise ShapeError(f"{at(self)} needs shapes (n, 2), (n,) and ({batch},), not {shapes}.")
        x, *sparse, lengths = placed(self, x, labels_indices, labels_values, sequence_length)
        labels = dispatch(dense_labels, (*sparse, lengths, steps, classes - 1, *self._flags))
        return dispatch(ctc, (x, *labels, lengths), name=self.name)


class LSTM(Primitive):
    """torch's LSTM with one flat weight: all layers' matrices, and then their biases.

    A layer has two biases, as on GPUs, or their sum. The last two results are unused zeros.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        has_bias: bool,
        bidirectional: bool,
        dropout: float,
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        _only(self, proj_size=(proj_size, 0))
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.has_bias, self.bidirectional = bool(has_bias), bool(bidirectional)
        self.dropout = within(self, "dropout", dropout, 0, 1)

    def _weights(self, flat: torch.Tensor) -> list[torch.Tensor]:
        ways, hidden, gates = 1 + self.bidirectional, self.hidden_size, 4 * self.hidden_size
        widths = [self.input_size] * ways + [hidden * ways] * (self.num_layers - 1) * ways
        shapes = [(gates, n) for width in widths for n in (width, hidden)]
        sizes = [prod(shape) for shape in shapes]
        each, odd = divmod(len(flat) - sum(sizes), gates * len(widths))
        if odd or each not in ((1, 2) if self.has_bias else (0,)):
            needed = sum(sizes) + gates * len(shapes) * self.has_bias
            raise ShapeError(f"{at(self)} needs {needed} weights, not {len(flat)}.")
        pieces = torch.split(flat, sizes + [gates] * (each * len(widths)))
        matrices, biases = [*map(torch.reshape, pieces, shapes)], list(pieces[len(shapes) :])
        if each == 1:
            biases = [b for bias in biases for b in (bias, torch.zeros_like(bias))]
        layers = (matrices[i : i + 2] + biases[i : i + 2] for i in range(0, len(shapes), 2))
        return [*chain(*layers)]

    def __call__(
        self, input: torch.Tensor, h: torch.Tensor, c: torch.Tensor, w: torch.Tensor
    ) -> tuple[Result, ...]:
        input, h, c, w = placed(self, input, h, c, w)
        weights = self._weights(torch.flatten(w))
        options = self.has_bias, self.num_layers, self.dropout, True, self.bidirectional, False
        results = dispatch(torch.lstm, (input, (h, c), weights, *options), name=self.name)
        return *results, input.new_zeros((1, 1)), input.new_zeros((1, 1))


class DynamicRNN(Primitive):
    """One LSTM layer, with the gates in the order input, candidate, forget, output.

    Returns every step's output twice, its cell, its four gates and the tanh of its cell.
    """

    def __init__(
        self,
        cell_type: str = "LSTM",
        direction: str = "UNIDIRECTIONAL",
        cell_depth: int = 1,
        use_peephole: bool = False,
        keep_prob: float = 1.0,
        cell_clip: float = -1.0,
        num_proj: int = 0,
        time_major: bool = True,
        activation: str = "tanh",
        forget_bias: float = 0.0,
        is_training: bool = True,
    ) -> None:
        super().__init__()
        _only(self, cell_type=(cell_type, "LSTM"), use_peephole=(use_peephole, False))
        _one_plain_layer(
            self, direction, cell_depth, keep_prob, cell_clip, num_proj, time_major, activation
        )
        self.forget_bias = forget_bias

    def __call__(
        self,
        x: torch.Tensor,
        w: torch.Tensor,
        b: torch.Tensor,
        seq_length: None,
        init_h: torch.Tensor,
        init_c: torch.Tensor,
    ) -> tuple[Result, ...]:
        _only(self, seq_length=(seq_length, None))
        width, dtype, steps = shape_of(self, x, 3)[2], b.dtype, []
        x, w, b, h, c = _alike(*placed(self, x, w, b, init_h, init_c))
        h, c, recurrent = _one_layer(h), _one_layer(c), w[width:]
        for step in torch.unbind(x @ w[:width] + b):
            i, j, f, o = torch.chunk(step + h @ recurrent, 4, -1)
            i, j, f, o = i.sigmoid(), j.tanh(), (f + self.forget_bias).sigmoid(), o.sigmoid()
            squashed = (c := f * c + i * j).tanh()
            steps.append((h := o * squashed, c, i, j, f, o, squashed))
        y, *others = (torch.stack(parts).to(dtype) for parts in zip(*steps))
        return y, y.to(init_h.dtype), *others


class DynamicGRUV2(Primitive):
    """One GRU layer.

    Returns every step's output twice, its update and reset gates, its candidate, and the part of
    the candidate that comes from the state.
    """

    def __init__(
        self,
        direction: str = "UNIDIRECTIONAL",
        cell_depth: int = 1,
        keep_prob: float = 1.0,
        cell_clip: float = -1.0,
        num_proj: int = 0,
        time_major: bool = True,
        activation: str = "tanh",
        gate_order: str = "rzh",
        reset_after: bool = True,
        is_training: bool = True,
    ) -> None:
        super().__init__()
        _only(self, reset_after=(reset_after, True))
        _one_plain_layer(
            self, direction, cell_depth, keep_prob, cell_clip, num_proj, time_major, activation
        )
        self.gate_order = choice(self, "gate_order", gate_order, ("rzh", "zrh"))

    def __call__(
        self,
        x: torch.Tensor,
        weight_input: torch.Tensor,
        weight_hidden: torch.Tensor,
        bias_input: torch.Tensor | None,
        bias_hidden: torch.Tensor | None,
        seq_length: None,
        init_h: torch.Tensor,
    ) -> tuple[Result, ...]:
        _only(self, seq_length=(seq_length, None))
        shape_of(self, x, 3)
        dtype, steps = tensors_in((bias_input, bias_hidden, init_h))[0].dtype, []
        given = placed(self, x, weight_input, weight_hidden, bias_input, bias_hidden, init_h)
        x, of_input, of_state, *biases, h = _alike(*given)
        h, (first, second) = _one_layer(h), (0 if b is None else b for b in biases)
        for step in torch.unbind(x @ of_input + first):
            *gates, new = torch.chunk(step, 3, -1)
            *recalled, hidden = torch.chunk(h @ of_state + second, 3, -1)
            gate = {n: (a + b).sigmoid() for n, a, b in zip(self.gate_order, gates, recalled)}
            new = (new + gate["r"] * hidden).tanh()
            h = (1 - gate["z"]) * new + gate["z"] * h
            steps.append((h, gate["z"], gate["r"], new, hidden))
        y, *others = (torch.stack(parts).to(dtype) for parts in zip(*steps))
        return y, y, *others


def _one_plain_layer(owner: Primitive, *values: object) -> None:
    offered = {"direction": "UNIDIRECTIONAL", "cell_depth": 1, "keep_prob": 1.0, "cell_clip": -1.0}
    offered |= {"num_proj": 0, "time_major": True, "activation": "tanh"}
    _only(owner, **dict(zip(offered, zip(values, offered.values(), strict=True))))
