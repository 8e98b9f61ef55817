"""The registry of sharding rules, keyed by torch function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._sharding.arrange import Arrangement, Counts
from .._sharding.layout import Layout, Shape
from .._sharding.signature import Signature, parse
from .errors import frames
from .shard import whole_shape
from .tree import map_tensors, tensors_in

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operand:
    """What a signature may know of a tensor."""

    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass
class Strategy:
    """What a primitive asks of one call. `counts` may be a function of (shapes, world)."""

    name: str
    counts: Counts | Callable[[Sequence[Shape], int], Counts]
    out_counts: Counts | None = None
    attributes: frozenset[str] = frozenset()  # the primitive's flags that affect layouts
    line: str = ""  # where it was set
    owner: object = field(default=None, repr=False, compare=False)
    compared: bool = False  # whether the ranks are known to agree on it
    key: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.key = self.counts, self.out_counts, self.attributes


@dataclass(frozen=True)
class Request:
    """What an operator call gives the code that chooses its layouts."""

    signature: Signature
    held: tuple[Layout, ...]
    counts: Counts | None = None
    out_counts: Counts | None = None
    attributes: frozenset[str] = frozenset()

    @property
    def world(self) -> int:
        return self.held[0].world


class Example(NamedTuple):
    """A call for the property test: `args` may hold `Sample`s in place of tensors."""

    func: Function
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Sample:
    """A random tensor. `dims` are letters, each of which the test gives a size, or fixed sizes."""

    dims: str
    kind: str = "real"  # or positive, unit, bool, int, distribution, or "index <letter>"


def example(func: Function, *args: Any, **kwargs: Any) -> Example:
    return Example(func, args, kwargs)


def _declaring_module() -> str:
    """The family of rules that is being imported."""
    return next(f.f_globals["__name__"] for f in frames() if f.f_code.co_name == "<module>")


@dataclass(frozen=True, eq=False)
class Rule:
    """How an operator is cut.

    `signature` is a declaration such as "m k, k n -> m n", or a function that takes the call's
    arguments, with an `Operand` for each tensor. It returns a declaration, a `Signature`, or None
    for a form that must run whole.
    """

    signature: str | Callable[..., str | Signature | None]
    examples: Sequence[Example]
    local: Function | None = None  # (site, *args): replaces the function if a coded factor is cut
    always_local: bool = False
    unmoved: int | None = None  # an input that `local` gets as it is held, and moves itself
    check: Function | None = None  # (site, *args) before any move: raises on all ranks or none
    arrange: Callable[[Request], Arrangement] | None = None  # where a plain matrix is not enough
    view: bool = False  # on one device the result may share memory with the first input
    defers: bool = False  # it does not count as a parameter's first use
    cuts_inputs_only: bool = False  # a strategy moves the inputs; then it runs as if it had none
    flops: Function | None = None  # (result, *args) on shards; by default one for each element
    family: str = field(default_factory=_declaring_module)  # for the docs' table

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature | None:
        """The signature of one call."""
        shapes = [whole_shape(t) for t in tensors_in((args, kwargs))]
        found = self.signature
        if not isinstance(found, str):
            args, kwargs = map_tensors(lambda t: Operand(whole_shape(t)), (args, kwargs))
            try:
                answer = found(*args, **kwargs)
            except (
                TypeError
            ):  # A form that the rule does not know: torch accepts it or says why not.
                return None
            if not isinstance(answer, str):
                return answer if answer and len(answer.inputs) == len(shapes) else None
            found = answer
        return parse(found, shapes) if found.split("->")[0].count(",") + 1 == len(shapes) else None


class Rewrite(NamedTuple):
    """An operator built from others. `compose` may decline by returning NotImplemented."""

    compose: Function
    everywhere: bool  # on one device too


RULES: dict[Function, Rule] = {}
REWRITES: dict[Function, Rewrite] = {}


def spellings(names: str) -> list[Function]:
    """Every function and method that torch has under these names."""
    found = (getattr(home, n, None) for n in names.split() for home in (torch, torch.Tensor, F))
    return list(dict.fromkeys(f for f in found if callable(f) and not isinstance(f, type)))


def declare(functions: Iterable[Function], rule: Rule) -> Rule:
    RULES.update(dict.fromkeys(functions, rule))
    return rule


def rewrite(*functions: Function, everywhere: bool = False) -> Callable[[Function], Function]:
    def register(compose: Function) -> Function:
        REWRITES.update(dict.fromkeys(functions, Rewrite(compose, everywhere)))
        return compose

    return register
