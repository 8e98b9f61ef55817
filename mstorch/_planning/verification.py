"""Comparing a network on simulated ranks with the same network on one device."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import boundary
from .._runtime.backward import gradients, tagged_like
from .._runtime.errors import IndexRangeError, ParallelError, user_line
from .._runtime.inputs import dataset_counts
from .._runtime.lazy import Lazy
from .._runtime.options import options_of, under
from .._runtime.rank import PER_RANK_MODES, Rank, acting_as, current
from .._runtime.rows import Rows
from .._runtime.shard import Shard, is_cut, layout_of, replace_data, tag
from .._runtime.simulation import simulate
from .._runtime.survey import survey
from .._runtime.torch_private import no_dispatch
from .._runtime.transport import Solo, accumulator
from .._runtime.tree import map_tensors, tensors_in, with_tensors
from .dry_run import planned_position
from .observer import Observer, observing
from .report import Op

# Relative to the largest value of a tensor: room for a reordered sum, and no more.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass
class Report:
    """What `verify` found. If not `ok`, `op` and `source` name the first operator that differs."""

    ok: bool
    message: str
    op: str | None = None
    source: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


class _NoMeaning(IndexRangeError, NotImplementedError):
    """The inputs have no result on one device, so no strategy is to blame."""


@dataclass
class _Traced:
    op: Op
    inputs: list[Any]
    outputs: list[Any]
    values: list[Tensor] = field(default_factory=list)


class _Tracer(Observer):
    """Refuses per-rank programs, and with `keep` remembers every operator's tensors."""

    def __init__(self, rank: Rank, keep: bool) -> None:
        super().__init__(rank)
        self.keep = keep
        self.coarsest = torch.float64
        self.traced: list[_Traced] = []
        self.grads: dict[int, Any] = {}

    def by_hand(self, name: str) -> None:
        raise NotImplementedError(
            f"verify cannot check the {name} at {user_line()}: a program with hand-written "
            "collectives has no meaning on one device."
        )

    def computed(self, *facts: Any, **more: Any) -> Op | None:
        op, inputs, outputs = super().computed(*facts, **more), facts[3], tensors_in(facts[-1])
        for out in outputs:
            self.coarsest = max(self.coarsest, out.dtype, key=lambda d: _TOLERANCE.get(d, 0))
        in_backward = self.rank.call and self.rank.call.backward
        if op and self.keep and not in_backward and any(isinstance(t, Shard) for t in outputs):
            self.traced.append(_Traced(op, list(inputs), outputs))
            for tensor in (*inputs, *outputs):
                if (
                    tensor.requires_grad
                    and isinstance(tensor, Shard)
                    and id(tensor) not in self.grads
                ):
                    self.grads[id(tensor)] = None
                    tensor.register_hook(partial(self.grads.__setitem__, id(tensor)))
        return op


class _Part(NamedTuple):
    """A rank's shard of a value. Gathering each value on every rank could fill the memory."""

    shard: Tensor
    box: Any
    shape: tuple[int, ...]


@dataclass
class _Outcome:
    values: dict[str, _Part]
    tracer: _Tracer
    grads: list[list[Tensor | None]]  # of each traced operator's inputs


def _whole(value: Any) -> Tensor:
    value = value.to_dense() if not isinstance(value, Tensor) or value.is_sparse else value
    return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().cpu().clone()


def _part(value: Any) -> _Part:
    if not (isinstance(value, Shard) and is_cut(value)) or value.is_sparse:
        whole = _whole(value)
        return _Part(whole, ..., tuple(whole.shape))
    layout, shard = value.sharding, value.to_local()  # type: ignore[attr-defined]
    return _Part(shard.detach(), layout.box(current().index), layout.shape)


def _results(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in _results(item)]
    return [value] if hasattr(value, "to_dense") else []


def _cpu_copy(tensor: Any) -> Any:
    """A whole copy, lazy if the tensor is."""
    result = copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()
    pending = getattr(result, "_pending", None)
    if layout_of(tensor) or tensor.device.type != "cpu":
        lazy = isinstance(pending, Lazy)
        data = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) if lazy else _whole(tensor)
        with no_dispatch():
            replace_data(result, data, None)
        if lazy:
            result._pending = pending
    if result.requires_grad:
        result.grad = None
    return result


def _copy(net: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that also reaches into closures, such as those of gradient functions."""
    pairs: list[tuple[CellType, CellType]] = []
    for fn in survey(net).functions:
        if fn.__closure__:
            cells = tuple(CellType() for _ in fn.__closure__)
            twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
            twin.__kwdefaults__, memo[id(fn)] = fn.__kwdefaults__, twin
            pairs += zip(fn.__closure__, cells)
    for cell, twin_cell in pairs:
        with suppress(ValueError):  # A variable may have no value yet.
            value = cell.cell_contents
            holds = isinstance(value, FunctionType) or survey(value).tensors
            twin_cell.cell_contents = copy.deepcopy(value, memo) if holds else value
    return copy.deepcopy(net, memo)


def _template(net: Any) -> Any:
    originals = survey(net).tensors
    template = _copy(net, {id(t): _cpu_copy(t) for t in originals.values()})
    known = set(map(id, originals.values()))
    for name, tensor in survey(template).tensors.items():
        if id(tensor) in known and isinstance(tensor, torch.nn.Parameter):
            raise ParallelError(
                f"verify at {user_line()} cannot copy {name}, which a function reaches as a "
                "global. Make it an attribute of a Cell, and pass that Cell."
            )
    return template


def _cotangent(index: int, out: Any) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(str(index).encode()))
    return torch.randn(tuple(out.shape), generator=generator).to(out.dtype)


def _jitter(tensors: list[Any]) -> None:
    """Change the last bits of the values, to learn how much rounding matters to this net."""
    with torch.no_grad():
        for i, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                tensor.mul_(1 + 2 * torch.finfo(tensor.dtype).eps * _cotangent(i, tensor))


def _trial(template: Any, inputs: Any, differentiate: bool, keep: bool, jitter: bool) -> _Outcome:
    rank, net = current(), _copy(template, {})
    rank.rehearsal, tracer = True, _Tracer(rank, keep)
    held = {t.name or path: t for path, t in survey(net).tensors.items()}
    leaves = [
        t.clone().requires_grad_(differentiate and t.is_floating_point())
        for t in tensors_in(inputs)
    ]
    if jitter:
        _jitter([*leaves, *held.values()])
    with observing(rank, tracer):
        args = with_tensors(inputs, [tag(t.clone(), None) for t in leaves])
        outputs = _results(boundary.run(net, net, args, {}))
        values = {f"output {i}": out for i, out in enumerate(outputs)}
        roots = [(i, t) for i, t in enumerate(outputs) if getattr(t, "requires_grad", False)]
        if differentiate and roots:
            asked = {**{f"input {i}": t for i, t in enumerate(leaves)}, **held}
            seeds = [_cotangent(*root) for root in roots]
            found = gradients([t for _, t in roots], seeds, list(asked.values()))
            with no_dispatch():
                for name, (grad, leaf) in zip(asked, found):
                    if grad is not None:
                        grad = grad.dense(leaf.shape) if isinstance(grad, Rows) else grad
                        values[f"the gradient of {name}"] = tagged_like(grad, leaf)
    values |= {f"{name} afterwards": tensor for name, tensor in held.items()}
    grads = []
    for step in tracer.traced:
        step.values = [_whole(out) for out in step.outputs]
        seen = (tracer.grads.get(id(t)) for t in step.inputs)
        grads.append([None if grad is None else _whole(grad) for grad in seen])
    return _Outcome({name: _part(value) for name, value in values.items()}, tracer, grads)


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs_().max()) if values.numel() else 0.0


def _room(want: Tensor, coarsest: torch.dtype, jittered: Tensor | None = None) -> float:
    """By how much rounding may change an element."""
    if not want.is_floating_point():
        return 0
    largest = _largest(want)
    room = _TOLERANCE[coarsest] * max(largest, 1e-3)
    if jittered is not None and jittered.shape == want.shape:
        # Capped, because breaking a tie can change a result by any amount.
        room += min(20 * _largest(jittered - want), 0.05 * max(largest, 1))
    return room


def _gap(got: Tensor, want: Tensor, room: float) -> str | None:
    if torch.equal(got, want):
        return None
    if not want.is_floating_point():
        return f"differs in {int((got != want).sum())} places"
    got, want = (t.to(accumulator(t.dtype)) for t in (got, want))
    close = torch.isclose(got, want, rtol=0, atol=room, equal_nan=True)
    if close.all():
        return None
    error = float((got - want)[~close].abs().max())
    return f"differs by up to {error:.3g} on values up to {_largest(want):.3g}"


def _part_difference(got: _Part | None, want: _Part | None, room: float) -> str | None:
    if got is None or want is None:
        present = want or got
        return "is missing" if present and present.shard.any() else None
    if (got.shape, got.shard.dtype) != (want.shape, want.shard.dtype):
        return f"is {got.shard.dtype} {got.shape} instead of {want.shard.dtype} {want.shape}"
    return _gap(got.shard, want.shard[got.box], room)


def _difference(got: Tensor | None, want: Tensor | None, coarsest: torch.dtype) -> str | None:
    parts = (None if t is None else _Part(t, ..., tuple(t.shape)) for t in (got, want))
    return _part_difference(next(parts), next(parts), 0 if want is None else _room(want, coarsest))


def _first_difference(ranks: Sequence[_Outcome], one: _Outcome, jittered: _Outcome) -> str | None:
    for name in {**one.values, **ranks[0].values}:
        want, other = one.values.get(name), jittered.values.get(name)
        room = _room(want.shard, one.tracer.coarsest, other.shard if other else None) if want else 0
        for index, outcome in enumerate(ranks):
            if problem := _part_difference(outcome.values.get(name), want, room):
                return f"On rank {index}, {name} {problem}"
    return None


def _culprit(ranks: Sequence[_Outcome], one: _Outcome) -> tuple[Op, str] | None:
    """The first operator whose result differs, or else the last whose gradient does."""
    steps = range(min(len(outcome.grads) for outcome in (one, *ranks)))
    for step in steps:
        for outcome in ranks:
            got, want = outcome.tracer.traced[step], one.tracer.traced[step]
            if any(_difference(a, b, one.tracer.coarsest) for a, b in zip(got.values, want.values)):
                return got.op, "result"
    for step in reversed(steps):
        for outcome in ranks:
            pairs = zip(outcome.grads[step], one.grads[step])
            if any(_difference(a, b, one.tracer.coarsest) for a, b in pairs):
                return outcome.tracer.traced[step].op, "gradient"
    return None


def verify(net: Any, *inputs: Any) -> Report:
    """Run CPU copies of `net` on `device_num` simulated ranks and on one device, and compare.

    It compares the outputs, the gradients under a random cotangent (unless the net runs backward
    itself) and the parameters afterwards. The inputs are whole unless `dataset_strategy` was set.
    If the net's parameters are cut already, every rank must call this.
    """
    with under(current(), options_of(net)):
        return _verify(current(), net, inputs)


def _verify(parent: Rank, net: Any, inputs: Any) -> Report:
    if parent.mode in PER_RANK_MODES:
        raise NotImplementedError(
            f"verify at {user_line()} cannot check a {parent.mode} program: each rank has its own "
            "tensors, so it has no meaning on one device. Use semi_auto_parallel."
        )
    world, template = planned_position(parent)[1], _template(net)
    inputs = map_tensors(_whole, inputs)
    alone = Rank(Solo(), {}, parent.settings)
    spread = Rank(Solo(), {**parent.options, "device_num": world}, parent.settings)
    spread.rehearsal = True
    given = tensors_in(inputs)
    if parent.spread and (counts := dataset_counts(spread, [tuple(t.shape) for t in given], world)):
        inputs = with_tensors(inputs, [t.repeat(c) if c else t for t, c in zip(given, counts)])
    spread.options["dataset_strategy"] = "full_batch"

    def run(host: Rank, differentiate: bool, keep: bool = False, jitter: bool = False) -> Any:
        with acting_as(host), torch.enable_grad():
            trial = partial(_trial, template, inputs, differentiate, keep, jitter)
            return simulate(trial, world if host is spread else 1)

    try:
        differentiate = not run(alone, False)[0].tracer.saw_backward
    except IndexRangeError as error:
        raise _NoMeaning(
            f"{error} One device refuses this too: there is nothing to verify."
        ) from None
    (one,), (jittered,) = run(alone, differentiate), run(alone, differentiate, jitter=True)
    problem = _first_difference(run(spread, differentiate), one, jittered)
    if problem is None:
        return Report(True, f"{world} ranks give the numbers of one device.")
    found = _culprit(run(spread, differentiate, keep=True), *run(alone, differentiate, keep=True))
    if found is None:
        return Report(False, f"{problem}, though every operator agrees.")
    op, what = found
    cause = f"The first {what} that differs is that of {op.name} at {op.source}."
    return Report(False, f"{problem}.\n{cause}", op.name, op.source)
