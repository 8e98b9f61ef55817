"""Running a module of experts on some of them, and finding out whether that gives its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import isfunction
from itertools import islice, product
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ..._rules.experts.exchange import Tokens
from ..._runtime.base.torch_private import module_tables, replace_children, replace_tables
from ..._sharding.layout import Shape

Meaning = Literal["experts", "choices"]  # what an integer attribute counts
_TRIAL_TOKENS = 32
_MOST_TRIALS = 32


class Form(NamedTuple):
    """How a module takes its tokens."""

    order: tuple[int, ...]  # for each of its parameters, the field of `Tokens`
    leading: int  # how many dimensions count the tokens
    has_slots: bool  # whether a last dimension counts each token's choices


def _twin(module: nn.Module, path: str, values: Mapping[str, object]) -> nn.Module:
    """A shallow copy with other weights and attributes, which `values` has by their full names."""
    twin: nn.Module = object.__new__(type_before_parametrizations(module))
    # What stands in for a method, such as `forward`, is bound to the module itself.
    own = vars(module).items()
    vars(twin).update(item for item in own if not isfunction(getattr(type(twin), item[0], None)))
    parameters, buffers, children = module_tables(module)
    weights = dict.fromkeys(parameters)
    for name, value in values.items():
        holder, _, last = name.rpartition(".")
        if holder == path:
            (weights if isinstance(value, Tensor) else vars(twin))[last] = value
    replace_tables(twin, weights, dict(buffers))
    kept = {
        n: m for n, m in children.items() if n != "parametrizations" or not is_parametrized(module)
    }
    below = {
        n: m if m is None else _twin(m, f"{path}.{n}".lstrip("."), values) for n, m in kept.items()
    }
    replace_children(twin, below)
    return twin


@dataclass(frozen=True)
class Part:
    """Calls a module's own code with the weights of some of its experts, as plain tensors."""

    module: Callable[[], nn.Module | None]  # a weak reference
    names: tuple[str, ...]  # of the weights
    stacked: tuple[bool, ...]
    form: Form
    counters: Mapping[str, Meaning]  # the attributes that must say how much it is given
    flags: Mapping[str, object]

    @property
    def original(self) -> nn.Module:
        module = self.module()
        assert module is not None
        return module

    def twin(self, tokens: Tokens, weights: Sequence[Tensor]) -> nn.Module:
        sizes = {"experts": len(weights[self.stacked.index(True)]), "choices": tokens.ids.shape[1]}
        counters = {name: sizes[meaning] for name, meaning in self.counters.items()}
        return _twin(
            self.original, "", {**self.flags, **counters, **dict(zip(self.names, weights))}
        )

    def run(self, twin: nn.Module, tokens: Tokens) -> Tensor:
        (order, leading, has_slots), (x, ids, gates) = self.form, tokens
        given = [x, ids, gates] if has_slots else [x, ids[:, 0], gates[:, 0]]
        if leading > 1:
            given = [tensor[(None,) * (leading - 1)] for tensor in given]
        return twin.forward(*(given[field] for field in order)).flatten(0, leading - 1)

    def __call__(self, tokens: Tokens, weights: Sequence[Tensor]) -> Tensor:
        return self.run(self.twin(tokens, weights), tokens)


class Fit(NamedTuple):
    part: Part
    row: Shape
    dtype: torch.dtype | None
    idle: tuple[int, ...] = ()


def fitted(
    part: Part, tokens: Tokens, weights: Sequence[Tensor], narrow: torch.dtype | None
) -> Fit | None:
    """Try a module on random tokens, whole and in parts. None if no way of parting it agrees.

    Only the shapes and types of the arguments count, so all ranks and dry runs find the same.
    """
    if next(part.original.buffers(), None) is not None:  # Each rank would keep its own statistics.
        return None
    with _apart():
        trial = _PartsTrial(part, tokens, weights)
        try:
            wanted = trial.with_all_experts()
        except Exception:
            return None
        for counters in islice(_readings(part.original, trial.count, trial.choices), _MOST_TRIALS):
            if trial.agrees(candidate := replace(part, counters=counters), wanted):
                dtype = trial.result_type(candidate, tokens, weights, narrow)
                return Fit(candidate, tuple(wanted[0].shape[1:]), dtype, trial.unused_by(wanted[0]))
    return None


@contextmanager
def _apart() -> Iterator[None]:
    """A trial must not disturb the running step's generator or checkpoint."""
    unseen = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    wide = torch.autocast("cpu", enabled=False)
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad(), unseen, wide:
        yield


def _readings(module: nn.Module, count: int, choices: int) -> Iterator[dict[str, Meaning]]:
    """What the attributes that equal one of these numbers may mean, the fewest changes first."""
    sizes: dict[Meaning, int] = {"experts": count, "choices": choices}
    options = {
        f"{path}.{name}".lstrip("."): [None, *meanings]
        for path, member in module.named_modules()
        for name, value in vars(member).items()
        if type(value) is int and (meanings := [m for m, n in sizes.items() if n == value > 1])
    }
    every = islice(product(*options.values()), _MOST_TRIALS**2)
    readings = ({name: m for name, m in zip(options, each) if m} for each in every)
    yield from sorted(readings, key=len)


class _PartsTrial:
    """All experts get the same random weights, so one stands for any, and takes little memory."""

    def __init__(self, part: Part, tokens: Tokens, weights: Sequence[Tensor]) -> None:
        self.part, self.generator = part, torch.Generator().manual_seed(0)
        self.count, self.choices = len(weights[part.stacked.index(True)]), tokens.ids.shape[1]
        self.dtype = torch.float64 if tokens.x.dtype == torch.float64 else torch.float32
        shapes = (weight.shape[is_stacked:] for weight, is_stacked in zip(weights, part.stacked))
        self.weights = [self._random(shape) / max(shape, default=1) ** 0.5 for shape in shapes]
        for weight in self.weights:
            weight.requires_grad_()
        x = self._random((_TRIAL_TOKENS, *tokens.x.shape[1:])).requires_grad_()
        gates = self._random((_TRIAL_TOKENS, self.choices)).abs().requires_grad_()
        scores = self._random((_TRIAL_TOKENS, self.count))
        scores[:, -1] = torch.inf  # If an expert has a limited capacity, this one is over it.
        ids = scores.argsort(descending=True)[
            :, torch.arange(self.choices, device="cpu") % self.count
        ]
        self.tokens = Tokens(x, ids.to(tokens.ids.dtype), gates)

    def _random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self.generator, dtype=self.dtype, device="cpu")

    def _stacks(self, count: int) -> list[Tensor]:
        pairs = zip(self.weights, self.part.stacked)
        return [w.expand(count, *w.shape) if is_stacked else w for w, is_stacked in pairs]

    def _with_gradients(self, out: Tensor) -> list[Tensor]:
        inputs = self.tokens.x, self.tokens.gates
        return [out, *torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)]

    def with_all_experts(self) -> list[Tensor]:
        """It raises if the module draws random numbers, or changes an attribute."""
        twin, state = self.part.twin(self.tokens, self._stacks(self.count)), torch.get_rng_state()
        before = [dict(vars(member)) for member in twin.modules()]
        out = self.part.run(twin, self.tokens)
        pairs = zip(before, map(vars, twin.modules()))
        kept = all(old.get(name) is value for old, new in pairs for name, value in new.items())
        if not (kept and torch.equal(state, torch.get_rng_state())):
            raise RuntimeError("The module has effects.")
        return self._with_gradients(out)

    def unused_by(self, out: Tensor) -> tuple[int, ...]:
        nodes = [out.grad_fn]
        seen = set(nodes)
        for node in filter(None, nodes):
            parents = {parent for parent, _ in node.next_functions} - seen
            nodes += parents
            seen |= parents
        edges = map(torch.autograd.graph.get_gradient_edge, self.weights)
        return tuple(i for i, edge in enumerate(edges) if edge.node not in seen)

    def _by_choice(self, part: Part, count: int) -> Tensor:
        x, ids, gates = self.tokens
        rows, chosen = x.repeat_interleave(self.choices, 0), ids.reshape(-1, 1) % count
        fields = rows, chosen, gates.new_ones(chosen.shape)
        pieces = zip(*(field.split([3, len(rows) - 3]) for field in fields))
        out = torch.cat([part(Tokens(*piece), self._stacks(count)) for piece in pieces])
        out = out * gates.reshape(-1, *[1] * (out.ndim - 1))
        return out.unflatten(0, ids.shape).sum(1)

    def agrees(self, part: Part, wanted: list[Tensor]) -> bool:
        try:
            for count in range(1, min(self.count, 3) + 1):
                for got, want in zip(self._with_gradients(self._by_choice(part, count)), wanted):
                    room = 1e-4 * float(want.detach().abs().max())
                    torch.testing.assert_close(got, want, rtol=0, atol=room)
        except Exception:
            return False
        return True

    def result_type(
        self, part: Part, real: Tokens, weights: Sequence[Tensor], narrow: torch.dtype | None
    ) -> torch.dtype:
        """A rank that gets no token must know it too."""
        x, ids, gates = (t[:1].to(like.dtype) for t, like in zip(self.tokens, real))
        stacks = [stack.to(weight.dtype) for stack, weight in zip(self._stacks(1), weights)]
        with torch.autocast("cpu", narrow, enabled=narrow is not None):
            return part(Tokens(x, ids[:, :1] * 0, gates[:, :1]), stacks).dtype
