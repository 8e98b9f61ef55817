"""Operators that depend on position: repeats, flips, rolls, triangles and one-hot codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Cut, Layout
from ..._sharding.signature import Dim, Mismatch, Signature, declaration, names, parse, position
from ..arguments import declare_each, listed
from ..indexing.lookup import Form, lookup
from ..spatial.windows import each


def _by_output(request: RuleCall) -> Arrangement:
    """The strategy's first entry describes the output. One for the input alone is also taken."""
    signature, counts = request.signature, request.counts
    if counts is None:
        return arrange.by_inputs(signature, request.held)
    described = replace(signature, inputs=(signature.outputs[0], *signature.inputs[1:]))
    if counts and len(counts[0]) == len(signature.inputs[0]) < len(signature.outputs[0]):
        described = signature
    per_factor = arrange.factor_counts(described, counts)
    cuts = arrange.factor_cuts(signature, per_factor, request.world)
    return arrange.arrange(signature, cuts, request.world)


def _tile_signature(input: Operand, dims: Sequence[int]) -> Signature:
    """Where the multiple is above 1, the factor counts the copies."""
    width = max(input.ndim, len(dims))
    sizes, multiples = ((1,) * (width - len(t)) + tuple(t) for t in (input.shape, dims))
    if any(multiple < 0 for multiple in multiples):
        raise Mismatch(f"The multiples {tuple(dims)} must not be negative.")
    inputs, outputs, factors = [], [], {}
    for factor, size, multiple in zip(names(width), sizes, multiples):
        inputs.append(Dim(factor if multiple == 1 else None, size))
        outputs.append(Dim(factor, size * multiple, 1 if multiple == 1 else size))
        factors[factor] = size if multiple == 1 else multiple
    return Signature((tuple(inputs[width - input.ndim :]),), (tuple(outputs),), factors)


def _tile(ctx: LocalContext, input: Tensor, dims: Sequence[int]) -> Tensor:
    shape = ctx.output_shape()
    sizes = (1,) * (len(shape) - input.ndim) + input.shape
    return input.repeat([length // max(size, 1) for length, size in zip(shape, sizes)])


declare(
    [torch.tile],
    Rule(
        _tile_signature,
        [example(torch.tile, Sample("a b c"), (2, 1, 3, 1))],
        _tile,
        always_local=True,
        arrange=_by_output,
        strides="contiguous",
    ),
)


def _tiled(least: bool) -> Any:
    def compose(x: Tensor, *sizes: Any, **kwargs: Any) -> Any:
        dims = listed(sizes or tuple(kwargs.values()))
        if least and len(dims) < x.ndim:
            return NotImplemented
        return dispatch(torch.tile, (x, tuple(map(int, dims))))

    return compose


rewrite(Tensor.repeat)(_tiled(least=True))
rewrite(Tensor.tile)(_tiled(least=False))


def _interleave_signature(input: Operand, repeats: int, dim: int) -> Signature | None:
    if type(repeats) is not int or repeats < 0 or dim is None:
        return None
    plain, at = parse("... -> ...", [input.shape]), position(dim, input.ndim)
    dims = list(plain.outputs[0])
    dims[at] = Dim(dims[at].factor, dims[at].size * repeats, repeats)
    return replace(plain, outputs=(tuple(dims),))


def repeat_each(x: Tensor, repeats: int, dim: int) -> Tensor:
    return torch.repeat_interleave(x, repeats, dim)


declare([repeat_each], Rule(_interleave_signature, [example(repeat_each, Sample("a b"), 3, 1)]))


@rewrite(*spellings("repeat_interleave"))
def _repeat_interleave(
    input: Any = None, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Any:
    if input is None or repeats is None:
        return NotImplemented
    if dim is None:
        input, dim = input.reshape(-1), 0
    if not isinstance(repeats, Tensor):
        return dispatch(repeat_each, (input, int(repeats), dim), name="repeat_interleave")
    if not -input.ndim <= dim < input.ndim:  # torch has the error for that.
        return NotImplemented
    ids = torch.repeat_interleave(repeats.expand(input.shape[dim]), output_size=output_size)
    return dispatch(lookup, (input, ids, Form(dim)))


def _flip_signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
    if not input.ndim:
        return None
    factors, dims = names(input.ndim), listed(args or tuple(kwargs.values()))
    custom = " ".join(factors[position(dim, input.ndim)] for dim in dims)
    return parse(declaration([factors], [factors]), [input.shape], custom=custom)


def _arrange_flip(request: RuleCall) -> Arrangement:
    """The blocks of a flipped dimension come out in the opposite order."""
    layouts, signature = _by_output(request), request.signature

    def mirrored(dim: Dim, cut: Cut) -> Cut:
        bounds = tuple(dim.size - bound for bound in reversed(cut.bounds))
        return Cut(cut.axes, bounds) if dim.factor in signature.custom else cut

    cuts = map(mirrored, signature.inputs[0], layouts.inputs[0].cuts)
    return replace(layouts, outputs=(Layout(request.world, cuts),))


def _flip(ctx: LocalContext, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Each rank trades shards with the one opposite."""
    peers = ctx.peers(ctx.axes(), "flips a sharded dimension")
    opposite = peers.size - 1 - peers.index
    traded = peers.permute(input, opposite, opposite, ctx.output_shape())
    return torch.flip(traded, tuple(listed(args or tuple(kwargs.values()))))


declare(
    spellings("flip"),
    Rule(
        _flip_signature,
        [example(torch.flip, Sample("a b c"), (0, -1))],
        _flip,
        arrange=_arrange_flip,
        strides="input",
    ),
)
rewrite(*spellings("flipud"))(lambda input: dispatch(torch.flip, (input, (0,))))
rewrite(*spellings("fliplr"))(lambda input: dispatch(torch.flip, (input, (1,))))


@rewrite(*spellings("roll"))
def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    shifts, dims = ([*map(int, each(v, 1))] for v in (shifts, () if dims is None else dims))
    if not input.numel() or len(shifts) != max(len(dims), 1):
        return NotImplemented
    if not dims:
        return _roll(input.reshape(-1), shifts, 0).reshape(input.shape)
    for shift, dim in zip(shifts, dims):
        size = input.shape[dim]
        head, tail = dispatch(torch.split, (input, (size - shift % size, shift % size), dim))
        input = dispatch(torch.cat, ((tail, head), dim), name="roll")
    return input


def _triangle_rule(func: Any, *examples: Any) -> Rule:
    def local(ctx: LocalContext, input: Tensor, diagonal: int = 0) -> Tensor:
        rows, columns = ctx.box()[-2:]
        return func(input, diagonal + rows.start - columns.start)

    return Rule(
        lambda input, diagonal=0: parse("... m n -> ... m n", [input.shape], custom="m n"),
        examples,
        local,
    )


declare_each("tril", _triangle_rule, (Sample("a b c"), 1))
declare_each("triu", _triangle_rule, (Sample("a b c"), 1))


def fill_where(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """`masked_fill` with a value that broadcasts."""
    return torch.where(mask, value.to(x.dtype), x)


declare(
    [fill_where],
    Rule(
        "..., ..., ... -> ...",
        [example(fill_where, Sample("a b"), Sample("b", "bool"), Sample(""))],
    ),
)


def _encoded(ids: Tensor, on: Tensor, off: Tensor, classes: slice, axis: int) -> Tensor:
    axis = position(axis, ids.ndim + 1)
    labels = torch.arange(classes.start, classes.stop, device=ids.device)
    return torch.where(ids.unsqueeze(axis) == labels.view(-1, *[1] * (ids.ndim - axis)), on, off)


def one_hot(ids: Tensor, on: Tensor, off: Tensor, depth: int, axis: int) -> Tensor:
    """An id that is no class gives `off` all along."""
    return _encoded(ids, on, off, slice(0, depth), axis)


def _one_hot_signature(ids: Operand, on: Operand, off: Operand, depth: int, axis: int) -> Signature:
    plain = parse("..., , -> ...", [ids.shape, on.shape, off.shape])
    dims, at = plain.outputs[0], position(axis, ids.ndim + 1)
    output = (*dims[:at], Dim("class", depth), *dims[at:])
    return Signature(plain.inputs, (output,), {**plain.sizes, "class": depth})


def _one_hot(
    ctx: LocalContext, ids: Tensor, on: Tensor, off: Tensor, depth: int, axis: int
) -> Tensor:
    return _encoded(ids, on, off, ctx.layouts.outputs[0].box(ctx.rank.index)[axis], axis)


declare(
    [one_hot],
    Rule(
        _one_hot_signature,
        [example(one_hot, Sample("a b", "index 6"), Sample(""), Sample(""), 5, 1)],
        _one_hot,
        always_local=True,
        arrange=_by_output,
    ),
)


def _check_classes(ctx: LocalContext, input: Tensor, num_classes: int) -> None:
    valid = (input >= 0) & (input < num_classes)
    ctx.require(0, input, valid, f"is not one of the {num_classes} classes.", sync=False)


declare(
    [F.one_hot],
    Rule(
        lambda input, num_classes: (
            parse("... -> ... c", [input.shape], c=num_classes) if num_classes > 0 else None
        ),
        [example(F.one_hot, Sample("a b", "index 4"), 4)],
        check=_check_classes,
    ),
)


def _isin_signature(elements: object, /, test_elements: object, **_: object) -> Signature | None:
    """With both tensors passed by keyword their order is unknown, so that call runs replicated."""
    if not isinstance(elements, Operand) or not isinstance(test_elements, Operand):
        return parse("... -> ...", [elements.shape]) if isinstance(elements, Operand) else None
    tests = " ".join(names(test_elements.ndim, "t"))
    return parse(f"..., {tests} -> ...", [elements.shape, test_elements.shape], replicated=tests)


declare(
    [torch.isin],
    Rule(
        _isin_signature,
        [example(torch.isin, Sample("a b", "int"), Sample("2", "int"))],
        ignores_floats=True,
    ),
)
