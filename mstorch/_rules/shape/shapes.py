"""Operators that rearrange elements: reshapes, transposes, broadcasts and joins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from math import lcm
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Renamed,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._runtime.tensor import global_shape
from ..._sharding.layout import Shape
from ..._sharding.signature import Dim, Mismatch, Signature, declaration, names, parse, position
from ..arguments import declare_each, listed, operands_in


def sketch(func: Any, shape: Shape, args: Any, kwargs: Any) -> Any:
    """What `func` does to a tensor of this shape, without data. `args` must hold no Operand."""
    try:
        return func(torch.empty(shape, device="meta"), *args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise Mismatch(str(error)) from None


def _regrouped(old: Shape, new: Shape) -> Signature:
    """Runs of dimensions with equal products pair up, and share a factor along their first ones."""
    inputs, outputs = [Dim(None, n) for n in old], [Dim(None, n) for n in new]
    sizes: dict[str, int] = {}
    ins, outs = ([i for i, n in enumerate(shape) if n > 1][::-1] for shape in (old, new))
    while ins and 0 not in old:
        i, j = ins.pop(), outs.pop()
        length, other = old[i], new[j]
        while length != other:
            if length < other:
                length *= old[ins.pop()]
            else:
                other *= new[outs.pop()]
        row, new_row = length // old[i], length // new[j]
        unit = lcm(row, new_row)  # a shard must end between whole rows on both sides
        if unit < length:
            sizes[f"d{i}"] = length // unit
            inputs[i] = Dim(f"d{i}", old[i], unit // row)
            outputs[j] = Dim(f"d{i}", new[j], unit // new_row)
    return Signature((tuple(inputs),), (tuple(outputs),), sizes)


def _reshape_rule(func: Any, *examples: Any) -> Rule:
    def signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
        given = (*args, *kwargs.values())
        if operands_in(given) or any(isinstance(value, torch.dtype) for value in given):
            return None
        return _regrouped(input.shape, tuple(sketch(func, input.shape, args, kwargs).shape))

    local = _ravel if func.__name__ == "ravel" else _reshape
    rule = Rule(signature, examples, local, always_local=True, shards_inputs_only=True)
    return replace(rule, view=True, write_back=write_reshaped)


def write_reshaped(value: Tensor, _: int, input: Tensor, *args: Any, **kwargs: Any) -> None:
    if value.dtype != input.dtype:  # `view(dtype)` has changed only the last dimension.
        value = dispatch(Tensor.view, (dispatch(Tensor.contiguous, (value,)), input.dtype))
    dispatch(Tensor.copy_, (input, dispatch(torch.reshape, (value, global_shape(input)))))


def _reshape(ctx: LocalContext, input: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.reshape(input, ctx.output_shape())


def _ravel(ctx: LocalContext, input: Tensor) -> Tensor:
    return _reshape(ctx, input.contiguous())


_RESHAPES: dict[str, list[Any]] = {
    "reshape": [(Sample("12 8"), (16, 6)), (Sample("a 6 c"), (-1,)), (Sample("a 12"), (-1, 4, 3))],
    "view": [(Sample("4 1 6"), 2, 12, 1)],
    "flatten": [(Sample("a b c"), 1)],
    "unflatten": [(Sample("a 6"), 1, (3, 2))],
    "ravel": [(Sample("a b"),)],
    "squeeze": [(Sample("a 1 b"),)],
    "unsqueeze": [(Sample("a b"), 1)],
}
for _name, _calls in _RESHAPES.items():
    declare_each(_name, _reshape_rule, *_calls)


def _permutation_rule(func: Any, *examples: Any) -> Rule:
    def signature(input: Operand, *args: Any, **kwargs: Any) -> str | None:
        if operands_in((*args, *kwargs.values())):
            return None
        order = sketch(func, tuple(range(2, input.ndim + 2)), args, kwargs).shape
        factors = names(input.ndim)
        return declaration([factors], [[factors[n - 2] for n in order]])

    def write_back(value: Tensor, _: int, input: Tensor, *args: Any, **kwargs: Any) -> None:
        order = sketch(func, tuple(range(2, input.ndim + 2)), args, kwargs).shape
        back = dispatch(torch.permute, (value, tuple(np.argsort(order).tolist())))
        dispatch(Tensor.copy_, (input, back))

    return Rule(signature, examples, view=True, write_back=write_back, defers=True)


_PERMUTATIONS = {
    "permute": ((2, 0, 1),),
    "transpose": (0, -1),
    "swapaxes": (0, 1),
    "swapdims": (1, 2),
    "movedim": (0, 2),
    "moveaxis": (2, 0),
    "t": (),
}
for _name, _args in _PERMUTATIONS.items():
    declare_each(_name, _permutation_rule, (Sample("a b c" if _args else "a b"), *_args))


def _expand_signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
    sizes = args or (kwargs["size"],)
    if operands_in(sizes):
        return None
    shape = tuple(sketch(Tensor.expand, input.shape, sizes, {}).shape)
    old = (None,) * (len(shape) - input.ndim) + input.shape
    outputs = tuple(Dim(f"d{i}" if n == m else None, n) for i, (n, m) in enumerate(zip(shape, old)))
    inputs = tuple(Dim(dim.factor, m) for dim, m in zip(outputs, old) if m is not None)
    return Signature((inputs,), (outputs,), {dim.factor: dim.size for dim in inputs if dim.factor})


declare(
    spellings("expand broadcast_to"),
    Rule(
        _expand_signature,
        [example(Tensor.expand, Sample("a 1 b"), 2, -1, 3, -1)],
        lambda ctx, input, *_, **__: input.expand(ctx.output_shape()),
        always_local=True,
        view=True,
    ),
)


def _shaped_like(func: Any) -> Callable[..., Any]:
    return lambda x, other: dispatch(func, (x, tuple(other.shape)))


rewrite(Tensor.view_as)(_shaped_like(Tensor.view))
rewrite(Tensor.reshape_as)(_shaped_like(Tensor.reshape))
rewrite(Tensor.expand_as)(_shaped_like(Tensor.expand))


def _concat_signature(
    tensors: Sequence[Operand], dim: int = 0, *, axis: Any = None
) -> Signature | None:
    """Each input is redistributed so that a rank holds its part of that rank's result."""
    if not tensors:
        raise Mismatch("It needs at least one tensor.")
    if len({t.ndim for t in tensors}) > 1 and any(t.shape == (0,) for t in tensors):
        return None
    factors = names(tensors[0].ndim)
    joined = position(dim if axis is None else axis, len(factors))
    shapes = [(*t.shape[:joined], 0, *t.shape[joined + 1 :]) for t in tensors]
    base = parse(declaration([factors] * len(tensors), [factors]), shapes)
    starts = [0, *accumulate(t.shape[joined] for t in tensors)]

    def part(dims: tuple[Dim, ...], start: int, stop: int) -> tuple[Dim, ...]:
        return (*dims[:joined], Dim(factors[joined], stop - start, 1, start), *dims[joined + 1 :])

    inputs = tuple(map(part, base.inputs, starts, starts[1:]))
    output = part(base.outputs[0], 0, starts[-1])
    return Signature(inputs, (output,), {**base.sizes, factors[joined]: starts[-1]})


def _stack_signature(
    tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None
) -> Signature:
    factors = names(tensors[0].ndim)
    at = position(dim if axis is None else axis, len(factors) + 1)
    text = declaration([factors] * len(tensors), [[*factors[:at], "n", *factors[at:]]])
    return parse(text, [t.shape for t in tensors], n=len(tensors))


declare(
    spellings("cat concat concatenate"),
    Rule(
        _concat_signature,
        [
            example(torch.cat, [Sample("a b"), Sample("c b"), Sample("1 b")]),
            example(torch.cat, (Sample("a b"), Sample("a c")), dim=-1),
        ],
        strides="format",
    ),
)
declare([torch.stack], Rule(_stack_signature, [example(torch.stack, [Sample("a b")] * 2, 1)]))


def concat(dim: int, *tensors: Tensor) -> Tensor:
    """`cat` with each tensor as an argument of its own, so that the dispatch cache can hold it."""
    return torch.cat(tensors, dim)


declare(
    [concat],
    Rule(
        lambda dim, *tensors: _concat_signature(tensors, dim),
        [example(concat, 1, Sample("a b"), Sample("a 2"))],
        strides="format",
    ),
)


@rewrite(*spellings("cat concat concatenate"), everywhere=True, steady=True)
def _cat(tensors: Sequence[Any], dim: int = 0, **kwargs: Any) -> Any:
    dim = kwargs.pop("axis", dim)
    if kwargs or not tensors or not all(isinstance(t, Tensor) for t in tensors):
        return NotImplemented
    # torch passes over an empty vector among tensors of any shape. Caches start as one.
    kept = [t for t in tensors if t.shape != (0,)]
    if len(kept) < len(tensors) and any(t.ndim > 1 for t in kept):
        dtype = reduce(torch.promote_types, (t.dtype for t in tensors))
        return dispatch(concat, (dim, *(t.to(dtype) for t in kept)), name="cat")
    return Renamed(concat, _unlisted, "cat")


def _unlisted(tensors: Sequence[Tensor], dim: int = 0, **kwargs: int) -> tuple[Any, ...]:
    return kwargs.get("axis", dim), *tensors


@rewrite(torch.broadcast_tensors)
def _broadcast_tensors(*tensors: Tensor) -> Any:
    try:
        shape = np.broadcast_shapes(*(t.shape for t in tensors))
    except ValueError:
        return NotImplemented
    return tuple(dispatch(Tensor.expand, (t, shape)) for t in tensors)


@rewrite(torch.meshgrid)
def _meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    vectors = listed(tensors)
    if indexing not in (None, "ij", "xy") or any(t.ndim > 1 for t in vectors):
        return NotImplemented
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[:2][::-1]
    lines = [
        t.reshape([-1 if d == dim else 1 for d in sorted(dims)]) for t, dim in zip(vectors, dims)
    ]
    return _broadcast_tensors(*lines)
