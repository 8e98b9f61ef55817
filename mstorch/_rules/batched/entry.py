"""The one rule for batch dimensions: they stay sharded, and torch's own kernel runs on the shards.

An entry's form lists the operator's parameters in order. A tensor has a pattern after a colon, and
so have the results after the arrow, where the last pattern serves for all further results:

    "input: ... _ _, B: ... _ _, upper -> ... *"
    "input: ~, n, dim=-1 -> ~"

In a pattern, a letter is a dimension that may be sharded, together with all others of that letter,
and `...` stands for any number of those, which broadcast. `_` is one replicated dimension, and `*`
any number. `~` stands for all dimensions: those that the parameters `dim...` name are replicated.
The results' sizes come from a call on meta tensors. A call that fits no form runs replicated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.base import Args, Function, Kwargs, tensors_in, user_line, with_tensors
from ..._runtime.dispatch import LocalContext, Operand, Rule, declare, example
from ..._sharding.layout import Shape, unordered
from ..._sharding.signature import Dim, Dims, Mismatch, Signature, declaration, parse, position
from ..arguments import functions_named, operands_in

Pattern = list[str]
Condition = Callable[..., object]  # of a call's arguments, by name


class _ParsedForm(NamedTuple):
    parameters: list[str]
    patterns: dict[str, Pattern]  # of the tensors
    defaults: dict[str, tuple[int, ...]]  # of the dimensions
    results: list[Pattern]


@cache
def _form(text: str) -> _ParsedForm:
    left, right = text.split("->")
    form = _ParsedForm([], {}, {}, [part.split() for part in right.split(",")])
    for parameter in left.split(","):
        name, colon, pattern = parameter.partition(":")
        name, equals, default = name.strip().partition("=")
        form.parameters.append(name)
        form.patterns.update({name: pattern.split()} if colon else {})
        form.defaults.update({name: tuple(map(int, default.split()))} if equals else {})
    return form


def _on_meta(value: object) -> object:
    if isinstance(value, Operand):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return [*map(_on_meta, value)] if operands_in(value) and isinstance(value, Sequence) else value


def _worked_on(form: _ParsedForm, named: Kwargs, ndim: int) -> set[int]:
    """The dimensions that the parameters `dim...` name. None and () name all."""
    found: set[int] = set()
    for name in (name for name in form.parameters if name.startswith("dim")):
        dims = named.get(name, form.defaults.get(name))
        dims = [dims] if isinstance(dims, int) else dims or range(ndim)
        found.update(position(dim, ndim) for dim in dims)
    return found


def _fitted(pattern: Pattern, ndim: int, spelt: dict[str, Pattern]) -> Pattern:
    """With each sign replaced by what it stands for, and `*` by the dimensions that are left."""
    tokens = [token for sign in pattern for token in spelt.get(sign, [sign])]
    if "*" in tokens:
        at = tokens.index("*")
        tokens[at : at + 1] = ["_"] * (ndim - len(tokens) + 1)
    return tokens


def _bind_inputs(form: _ParsedForm, named: Kwargs) -> tuple[Signature, Pattern]:
    """A signature whose output has the dimensions `...`, and what `~` stands for."""
    given = [(form.patterns[key], t) for key, value in named.items() for t in operands_in(value)]
    ndim = next((t.ndim for pattern, t in given if "~" in pattern), 0)
    worked = _worked_on(form, named, ndim) if ndim else ()
    along = ["_" if d in worked else f"d{d}" for d in range(ndim)]
    shapes = [t.shape for _, t in given]
    return _parsed([pattern for pattern, _ in given], shapes, along), along


def _parsed(patterns: list[Pattern], shapes: list[Shape], along: Pattern) -> Signature:
    inputs: list[Pattern] = []
    replicated: Pattern = []
    for pattern, shape in zip(patterns, shapes):
        names = _fitted(pattern, len(shape), {"~": [n if n == "_" else f"{n}?" for n in along]})
        for at in (at for at, name in enumerate(names) if name == "_"):
            names[at] = f"_{len(replicated)}"
            replicated.append(names[at])
        inputs.append(names)
    return parse(declaration(inputs, [["..."]]), shapes, " ".join(replicated))


def _bind_result(pattern: Pattern, shape: Shape, inputs: Signature, along: Pattern) -> Dims:
    """A factor may come out a whole number of times as long, as the channels do in `unfold`."""
    spelt = {"...": [dim.factor or "_" for dim in inputs.outputs[0]], "~": along}
    if len(tokens := _fitted(pattern, len(shape), spelt)) > len(shape):
        tokens = _fitted(pattern, len(shape), {**spelt, "~": [n for n in along if n != "_"]})
    dims = []
    for token, size in zip(tokens, shape, strict=True):
        length = inputs.sizes.get(token)
        scale = size // length if length else 1
        if length is not None and (size != length * scale or not scale):
            raise Mismatch(f"A result has size {size} where {length} was declared.")
        dims.append(Dim(None if length is None else token, size, scale))
    return tuple(dims)


def _by_name(form: _ParsedForm, args: Args, kwargs: Kwargs) -> Kwargs | None:
    """A call's arguments, if its tensors are those of the form."""
    named = {**dict(zip(form.parameters, args)), **kwargs}
    tensors = {name for name, value in named.items() if operands_in(value)}
    if tensors - form.patterns.keys() or operands_in(args[len(form.parameters) :]):
        return None
    # A list of numbers in a tensor's place, one for each sample, cannot be sharded.
    others = [named.get(name) for name in form.patterns.keys() - tensors]
    return None if any(isinstance(value, Sequence) for value in others) else named


@dataclass(frozen=True)
class _BatchedOp:
    func: Function
    forms: Mapping[str, Condition | None]
    on_meta: Function
    may_fail: bool
    filler: Callable[[Tensor], Tensor]

    def signature(self, *args: object, **kwargs: object) -> Signature | None:
        try:
            made = self.on_meta(*map(_on_meta, args), **{k: _on_meta(v) for k, v in kwargs.items()})
        except Exception:  # Run replicated, torch says on every rank what is wrong.
            return None
        shapes = [tuple(result.shape) for result in tensors_in(made)]
        for form, holds in zip(map(_form, self.forms), self.forms.values()):
            if (named := _by_name(form, args, kwargs)) is None or (holds and not holds(**named)):
                continue
            patterns = form.results + form.results[-1:] * len(shapes)
            with suppress(ValueError):  # The dimensions or their sizes are those of another form.
                inputs, along = _bind_inputs(form, named)
                results = [_bind_result(*pair, inputs, along) for pair in zip(patterns, shapes)]
                return replace(inputs, outputs=tuple(results))
        return None

    def local(self, ctx: LocalContext, /, *args: object, **kwargs: object) -> object:
        if ctx.rank.is_dry_run and tensors_in((args, kwargs))[0].is_meta:
            return self._on_shards(ctx, self.on_meta, args, kwargs)
        run = partial(self._on_shards, ctx, self.func, args, kwargs)
        return _failing_together(ctx, run) if self.may_fail and ctx.layouts.cuts else run()

    def _on_shards(self, ctx: LocalContext, func: Function, args: Args, kwargs: Kwargs) -> object:
        """An empty shard gets one harmless element, whose result is dropped.

        Many kernels refuse an empty batch, and some leave it out of the autograd graph.
        """
        if not (empty := [factor for factor in ctx.layouts.cuts if not ctx.length(factor)]):
            return func(*args, **kwargs)

        def grown(x: Tensor, dims: Dims) -> Tensor:
            for at in (at for at, dim in enumerate(dims) if dim.factor in empty):
                extra = x.new_empty((*x.shape[:at], 1, *x.shape[at + 1 :]))
                x = torch.cat([x, self.filler(extra)], at)
            return x

        shards = map(grown, tensors_in((args, kwargs)), ctx.signature.inputs)
        args, kwargs = with_tensors((args, kwargs), shards)
        made = func(*args, **kwargs)
        boxes = (map(slice, ctx.output_shape(i)) for i in range(len(ctx.signature.outputs)))
        return with_tensors(
            made, [t[tuple(box)].clone() for t, box in zip(tensors_in(made), boxes)]
        )


def _failing_together(ctx: LocalContext, run: Callable[[], object]) -> object:
    """Only one rank may hold the singular matrix or the bad index, and all must raise."""
    result, failure = None, None
    try:
        result = run()
    except (RuntimeError, IndexError, ValueError) as error:
        start = tuple(span.start for span in ctx.box())
        place = f"At {user_line()}, in rank {ctx.rank.index}'s shard, which starts at {start}"
        failure = type(error), f"{place}: {error}"
    peers = ctx.peers(unordered(ctx.axes(ctx.layouts.cuts)), "checks its values")
    for kind, message in filter(None, peers.all_gather_object(failure)):
        raise kind(message)
    return result


def batched(
    names: str,
    forms: str | Mapping[str, Condition],
    *args: object,
    on_meta: Function | None = None,
    may_fail: bool = False,
    view: bool = False,
    filler: Callable[[Tensor], Tensor] = torch.zeros_like,
    **kwargs: object,
) -> None:
    """Declare operators. The arguments that are not named here are their example.

    `forms` are separated by `|`, or each has a condition under which it holds. `on_meta` stands in
    for a kernel that meta tensors lack. `may_fail` is for an operator that checks its values.
    `filler` makes an element of the batch that the kernel accepts, like the one that it is given.
    """
    conditions = dict.fromkeys(forms.split("|")) if isinstance(forms, str) else forms
    for name in names.split():
        for i, func in enumerate(functions_named(name)):
            entry = _BatchedOp(func, conditions, on_meta or func, may_fail, filler)
            examples = [] if i else [example(func, *args, **kwargs)]
            local = None if view else entry.local  # A view takes an empty shard as it is.
            declare([func], Rule(entry.signature, examples, local, always_local=True, view=view))
