"""Recurrent layers on torch's kernels, under MindSpore's names for the parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..._runtime.base import ShapeError, map_tensors, user_line
from ...common.initializer import Uniform, initializer
from ...common.parameter import Parameter, ParameterTuple
from ...ops._arguments import choice
from ..cell import Cell
from .basic import check_positive

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]


class _Recurrent(Cell):
    _kernel, _gates = "rnn_tanh", 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        has_bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size, num_layers) < 1 or not 0 <= dropout < 1:
            raise ValueError(
                f"{type(self).__name__} at {user_line()} needs positive sizes, and a dropout from "
                "0 to below 1."
            )
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.has_bias, self.batch_first, self.dropout = has_bias, batch_first, dropout
        self.bidirectional, ways = bidirectional, ["", "_reverse"][: 1 + bidirectional]
        self._ends = [f"l{layer}{way}" for layer in range(num_layers) for way in ways]
        rows, widths = self._gates * hidden_size, (input_size, hidden_size * len(ways))

        def each(kind: str, *shape: int | None) -> ParameterTuple:
            made = []
            for i, end in enumerate(self._ends):
                sizes = [n or widths[i >= len(ways)] for n in shape]
                values = initializer(Uniform(hidden_size**-0.5), sizes, dtype)
                made.append(Parameter(values, f"{kind}_{end}"))
            return ParameterTuple(made)

        self.w_ih_list = each("weight_ih", rows, None)
        self.w_hh_list = each("weight_hh", rows, hidden_size)
        if has_bias:
            self.b_ih_list, self.b_hh_list = each("bias_ih", rows), each("bias_hh", rows)

    def construct(self, x: torch.Tensor, hx: Any = None, seq_length: Any = None) -> tuple[Any, Any]:
        """Each step's output, and the last state. Past its `seq_length`, a sequence gives zeros."""
        if x.ndim != 3 or x.shape[2] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} at {user_line()} takes 3 dimensions, the last of size "
                f"{self.input_size}, not {tuple(x.shape)}."
            )
        if hx is None:
            zeros = x.new_zeros((len(self._ends), x.shape[not self.batch_first], self.hidden_size))
            hx = (zeros, zeros) if self._kernel == "lstm" else zeros
        kinds = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"][: 2 + 2 * self.has_bias]
        weights = [
            getattr(self, f"{kind}_{end}").to(x.dtype) for end in self._ends for kind in kinds
        ]
        options = self.has_bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if seq_length is None:
            out, *state = getattr(torch, self._kernel)(x, hx, weights, *options, self.batch_first)
        else:
            out, state = self._up_to(seq_length, x, hx, (weights, *options))
        return out, tuple(state) if self._kernel == "lstm" else state[0]

    def _up_to(self, lengths: Any, x: torch.Tensor, hx: Any, rest: tuple[Any, ...]) -> Any:
        packed = pack_padded_sequence(x, lengths.tolist(), self.batch_first, enforce_sorted=False)
        order, back = packed.sorted_indices, packed.unsorted_indices
        hx = map_tensors(lambda part: part[:, order], hx)
        data, *state = getattr(torch, self._kernel)(packed.data, packed.batch_sizes, hx, *rest)
        results, steps = PackedSequence(data, *packed[1:]), x.shape[self.batch_first]
        out, _ = pad_packed_sequence(results, self.batch_first, total_length=steps)
        return out, [part[:, back] for part in state]


class RNN(_Recurrent):
    """Elman layers, with the `nonlinearity` "tanh" or "relu"."""

    def __init__(self, *args: Any, nonlinearity: str = "tanh", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN at {user_line()} takes 'tanh' or 'relu', not {nonlinearity!r}.")
        self._kernel = f"rnn_{nonlinearity}"


class GRU(_Recurrent):
    """Layers of gated recurrent units."""

    _kernel, _gates = "gru", 3


class LSTM(_Recurrent):
    """Layers of long short-term memory. Their state is the pair (h, c)."""

    _kernel, _gates = "lstm", 4


class _OneStep(Cell):
    _kernel, _gates = "rnn_tanh", 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        has_bias: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_positive(self, input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.has_bias = input_size, hidden_size, has_bias

        def drawn(*width: int) -> Parameter:
            shape = self._gates * hidden_size, *width
            return Parameter(initializer(Uniform(hidden_size**-0.5), shape, dtype))

        self.weight_ih, self.weight_hh = drawn(input_size), drawn(hidden_size)
        self.bias_ih: Parameter | None = drawn() if has_bias else None
        self.bias_hh: Parameter | None = drawn() if has_bias else None

    def construct(self, x: torch.Tensor, hx: Any) -> Any:
        """The next state."""
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return getattr(torch, f"{self._kernel}_cell")(x, hx, *weights)


class RNNCell(_OneStep):
    """One step of an Elman layer, with the `nonlinearity` "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        has_bias: bool = True,
        nonlinearity: str = "tanh",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(input_size, hidden_size, has_bias, dtype)
        self._kernel = f"rnn_{choice(self, 'nonlinearity', nonlinearity, ('tanh', 'relu'))}"


class GRUCell(_OneStep):
    """One step of a gated recurrent unit."""

    _kernel, _gates = "gru", 3


class LSTMCell(_OneStep):
    """One step of a long short-term memory. Its state is the pair (h, c)."""

    _kernel, _gates = "lstm", 4
