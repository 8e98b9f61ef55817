"""The registry of sharding rules, keyed by torch function."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple, NoReturn

import torch
import torch.nn.functional as F

from ..._sharding.arrange import Arrangement, Counts, by_inputs, by_strategy
from ..._sharding.layout import Layout, Shape
from ..._sharding.signature import Signature, parse
from ..base import Args, Function, Kwargs, counting_writes, frames, map_tensors, tensors_in
from ..tensor import global_shape


class _NeedsValue(Exception):
    """A tensor was passed where the rule expects a number, such as a dimension."""


@dataclass(frozen=True)
class Operand:
    """What a signature may know of a tensor."""

    shape: Shape
    dtype: torch.dtype | None = None  # only to find the results' shapes: plans serve all types

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _value(self, *_: object) -> NoReturn:
        raise _NeedsValue

    __index__ = __iter__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __mod__ = _value
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __rfloordiv__ = __rmod__ = _value


@lru_cache(maxsize=4096)
def _interned(*parts: object) -> object:
    """One object for equal parts, which is quicker to hash than they are."""
    return object()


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
    key: object = field(init=False)

    def __post_init__(self) -> None:
        self.key = _interned(self.counts, self.out_counts, self.attributes)

    def __setstate__(self, state: Kwargs) -> None:
        vars(self).update(state)
        self.__post_init__()


@dataclass(frozen=True)
class RuleCall:
    """What an operator call gives the code that chooses its layouts."""

    signature: Signature
    held: tuple[Layout, ...]
    counts: Counts | None = None
    out_counts: Counts | None = None
    attributes: frozenset[str] = frozenset()

    @property
    def world(self) -> int:
        return self.held[0].world

    def usual_layouts(self, pinned: bool = False) -> Arrangement:
        """What the call gets if its rule has no `arrange`."""
        if self.counts is None:
            return by_inputs(self.signature, self.held, pinned)
        return by_strategy(self.signature, self.counts, self.world)


class Example(NamedTuple):
    """A call for the property test: `args` may hold `Sample`s in place of tensors."""

    func: Function
    args: Args
    kwargs: Kwargs


@dataclass(frozen=True)
class Sample:
    """A random tensor. `dims` are letters, each of which the test gives a size, or fixed sizes."""

    dims: str
    kind: str = "real"  # or another that the property test knows, such as "index <letter>"


def example(func: Function, *args: object, **kwargs: object) -> Example:
    return Example(func, args, kwargs)


def _importing_module() -> str:
    tops = (f for f in frames() if not f.f_code.co_flags & inspect.CO_NEWLOCALS)
    return next((top.f_globals.get("__name__", "") for top in tops), "")


@lru_cache(maxsize=4096)
def takes(function: Function, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@dataclass(frozen=True, eq=False)
class Rule:
    """How an operator is sharded.

    `signature` is a declaration such as "m k, k n -> m n", or a function that takes the call's
    arguments, with an `Operand` for each tensor. It returns a declaration, a `Signature`, or None
    for a form that must run replicated. So must a call that does not fit its parameters.
    """

    signature: str | Callable[..., str | Signature | None]
    examples: Sequence[Example]
    local: Function | None = None  # (context, *args): replaces it if a custom factor is sharded
    always_local: bool = False
    reads_itself: int | None = None  # an input that `local` gets as it is held
    is_lookup: bool = False  # it reads a few rows of its first input, wherever those are stored
    check: Function | None = None  # (context, *args) comes first, and raises on all ranks or none
    arrange: Callable[[RuleCall], Arrangement] | None = None  # where a plain matrix is not enough
    view: bool = False  # on one device the result may share memory with the first input
    write_back: Function | None = None  # (value, result's number, *args): stores a view's value
    # Whose order of dimensions the results have in memory, where that is not the usual: the first
    # "input"'s, or its "format" if that is channels-last. One that looks pointwise follows its
    # inputs, unless it says "contiguous".
    strides: Literal["input", "format", "contiguous"] | None = None
    defers: bool = False  # it does not count as a parameter's first use
    shards_inputs_only: bool = False  # a strategy places the inputs; then it runs as with none
    ignores_floats: bool = False  # `signature` reads none, so rates and scales stay out of keys
    flops: Function | None = None  # (result, *args) on shards; by default one for each element
    family: str = field(default_factory=_importing_module)  # for the docs' table

    @property
    def follows_input(self) -> bool:
        """Whether plans leave it where its input is, since it computes little or nothing."""
        return self.view or self.defers

    @property
    def may_communicate(self) -> bool:
        """Whether `local` may send messages. That of a reshape or a broadcast never does."""
        return not (self.view and self.always_local)

    def bind(self, args: Args, kwargs: Kwargs) -> Signature | None:
        """The signature of one call."""
        shapes = [global_shape(t) for t in tensors_in((args, kwargs))]
        found = self.signature if isinstance(self.signature, str) else None
        if callable(self.signature) and takes(self.signature, len(args), tuple(kwargs)):
            args, kwargs = map_tensors(lambda t: Operand(global_shape(t), t.dtype), (args, kwargs))
            try:
                answer = self.signature(*args, **kwargs)
            except _NeedsValue:
                return None
            if not isinstance(answer, str):
                return answer if answer and len(answer.inputs) == len(shapes) else None
            found = answer
        fits = found is not None and found.split("->")[0].count(",") + 1 == len(shapes)
        return parse(found, shapes) if found and fits else None


class Rewrite(NamedTuple):
    """An operator built from others. `compose` may decline by returning NotImplemented."""

    compose: Function
    everywhere: bool  # on one device too
    steady: bool = False  # it declines by layouts, shapes and constants alone, floats among them


class Renamed(NamedTuple):
    """A rewrite's answer that the call is one of `func`.

    The dispatch cache keeps it, so it must follow from layouts, shapes and constants alone.
    """

    func: Function
    arguments: Callable[..., Args]  # `func`'s, from the call's own. It must hold no tensor.
    name: str | None = None


RULES: dict[Function, Rule] = {}
REWRITES: dict[Function, Rewrite] = {}


def spellings(names: str) -> list[Function]:
    """Every function and method that torch has under these names."""
    found = (getattr(home, n, None) for n in names.split() for home in (torch, torch.Tensor, F))
    return list(dict.fromkeys(f for f in found if callable(f) and not isinstance(f, type)))


@lru_cache(maxsize=1024)
def gathering(name: str) -> Function:
    """A copy that has no rule, so that plans, `strict` and the search see it gather its input."""

    def replicated(x: torch.Tensor) -> torch.Tensor:
        return counting_writes(torch.clone(x))

    replicated.__name__ = name
    return replicated


def declare(functions: Iterable[Function], rule: Rule) -> Rule:
    RULES.update(dict.fromkeys(functions, rule))
    return rule


def rewrite(
    *functions: Function, everywhere: bool = False, steady: bool = False
) -> Callable[[Function], Function]:
    def register(compose: Function) -> Function:
        REWRITES.update(dict.fromkeys(functions, Rewrite(compose, everywhere, steady)))
        return compose

    return register
