"""Operators that rearrange elements: reshapes, transposes, joins, splits and slices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import lcm
from typing import Any

import torch
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.rule import Operand, Rule, Sample, declare, example, rewrite, spellings
from .._runtime.site import Site
from .._sharding.layout import Shape
from .._sharding.signature import Dim, Mismatch, Signature, declaration, names, parse, position


def _sketch(func: Any, shape: Shape, args: Any, kwargs: Any) -> Any:
    """What `func` does to a tensor of this shape, without data."""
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
        unit = lcm(row, new_row)  # a cut must fall between whole rows on both sides
        if unit < length:
            sizes[f"d{i}"] = length // unit
            inputs[i] = Dim(f"d{i}", old[i], unit // row)
            outputs[j] = Dim(f"d{i}", new[j], unit // new_row)
    return Signature((tuple(inputs),), (tuple(outputs),), sizes)


def _reshape_rule(func: Any, *examples: Any) -> Rule:
    def signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
        if any(isinstance(v, (torch.dtype, Operand)) for v in (*args, *kwargs.values())):
            return None
        return _regrouped(input.shape, tuple(_sketch(func, input.shape, args, kwargs).shape))

    return Rule(signature, examples, _reshape, always_local=True, view=True, cuts_inputs_only=True)


def _reshape(site: Site, input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input.reshape(site.output_shape())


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
    for _func in spellings(_name):
        _shown = [example(_func, *call) for call in _calls] if _func is spellings(_name)[0] else []
        declare([_func], _reshape_rule(_func, *_shown))


def _permutation_rule(func: Any, *examples: Any) -> Rule:
    def signature(input: Operand, *args: Any, **kwargs: Any) -> str:
        order = _sketch(func, tuple(range(2, input.ndim + 2)), args, kwargs).shape
        factors = names(input.ndim)
        return declaration([factors], [[factors[n - 2] for n in order]])

    return Rule(signature, examples, view=True, defers=True)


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
    _first, *_rest = spellings(_name)
    declare(
        [_first],
        _permutation_rule(_first, example(_first, Sample("a b c" if _args else "a b"), *_args)),
    )
    for _func in _rest:
        declare([_func], _permutation_rule(_func))


def _expand_signature(input: Operand, *args: Any, **kwargs: Any) -> Signature:
    sizes = args or tuple(kwargs.values())
    shape = tuple(_sketch(Tensor.expand, input.shape, sizes, {}).shape)
    old = (None,) * (len(shape) - input.ndim) + input.shape
    outputs = tuple(Dim(f"d{i}" if n == m else None, n) for i, (n, m) in enumerate(zip(shape, old)))
    inputs = tuple(Dim(dim.factor, m) for dim, m in zip(outputs, old) if m is not None)
    return Signature((inputs,), (outputs,), {dim.factor: dim.size for dim in inputs if dim.factor})


declare(
    spellings("expand broadcast_to"),
    Rule(
        _expand_signature,
        [example(Tensor.expand, Sample("a 1 b"), 2, -1, 3, -1)],
        lambda site, input, *_, **__: input.expand(site.output_shape()),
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
    """Each input moves so that its part of a rank's block of the result lies on that rank."""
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


def _stack_signature(tensors: Sequence[Operand], dim: int = 0) -> Signature:
    factors = names(tensors[0].ndim)
    at = position(dim, len(factors) + 1)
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
    ),
)
declare([torch.stack], Rule(_stack_signature, [example(torch.stack, [Sample("a b")] * 2, 1)]))


def _pieces_rule(func: Any, dim_at: int, *examples: Any) -> Rule:
    """Operators that take pieces along one dimension, which is needed whole."""

    def signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
        if any(isinstance(v, Operand) for v in (*args, *kwargs.values())):
            return None
        result = _sketch(func, input.shape, args, kwargs)
        at = position(args[dim_at] if len(args) > dim_at else kwargs.get("dim", 0), input.ndim)
        dims = tuple(Dim(None if i == at else f"d{i}", n) for i, n in enumerate(input.shape))
        outputs = tuple(
            (
                *dims[:at],
                *([Dim(None, t.shape[at])] if t.ndim == input.ndim else []),
                *dims[at + 1 :],
            )
            for t in (result if isinstance(result, (tuple, list)) else [result])
        )
        return Signature((dims,), outputs, {d.factor: d.size for d in dims if d.factor})

    return Rule(signature, examples, view=True)


_PIECES = {  # the position of `dim` among the arguments, and an example
    "split": (1, (2, 1)),
    "chunk": (1, (2, 0)),
    "tensor_split": (1, (2, -1)),
    "unbind": (0, (1,)),
    "narrow": (0, (1, 0, 1)),
    "select": (0, (0, -1)),
}
for _name, (_at, _args) in _PIECES.items():
    _first, *_rest = spellings(_name)
    declare([_first], _pieces_rule(_first, _at, example(_first, Sample("a b c"), *_args)))
    for _func in _rest:
        declare([_func], _pieces_rule(_func, _at))


def _index_signature(input: Operand, index: Any) -> Signature | None:
    """Basic indexing: a dimension that is taken whole may stay cut."""
    items = list(index) if isinstance(index, tuple) else [index]
    bounds = [b for s in items if isinstance(s, slice) for b in (s.start, s.stop, s.step)]
    basic = all(i is None or i is ... or type(i) in (int, slice) for i in items)
    if not basic or any(b is not None and type(b) is not int for b in bounds):
        return None
    used = sum(i is not None and i is not ... for i in items)
    at = next((n for n, i in enumerate(items) if i is ...), len(items))
    items[at : at + 1] = [slice(None)] * (input.ndim - used)
    if used > input.ndim or any(i is ... for i in items):
        return None
    inputs: list[Dim] = []
    outputs: list[Dim] = []
    for item in items:
        if item is None:
            outputs.append(Dim(None, 1))
            continue
        size = input.shape[len(inputs)]
        inputs.append(Dim(f"d{len(inputs)}" if item == slice(None) else None, size))
        if isinstance(item, slice):
            outputs.append(Dim(inputs[-1].factor, len(range(size)[item])))
    return Signature(
        (tuple(inputs),), (tuple(outputs),), {d.factor: d.size for d in inputs if d.factor}
    )


declare(
    [Tensor.__getitem__],
    Rule(
        _index_signature,
        [
            example(Tensor.__getitem__, Sample("a b c"), (slice(None), -1)),
            example(Tensor.__getitem__, Sample("a b c"), (None, ..., slice(0, None, 2))),
        ],
        view=True,
    ),
)
declare(
    spellings("tril triu"),
    Rule(
        lambda x, *_, **__: parse("... m n -> ... m n", [x.shape], whole="m n"),
        [example(torch.tril, Sample("a b c"))],
    ),
)
