"""What stands in for the `forward` of a module of experts, so that its tokens travel."""

from __future__ import annotations

import inspect
import re
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._rules.experts.exchange import Experts, Tokens
from ..._rules.experts.routed import routed
from ..._runtime.base import Args, Function, Kwargs, autocast_type, no_dispatch, user_line
from ..._runtime.base.torch_private import never_compile
from ..._runtime.dispatch import dispatch
from ..._runtime.state import Rank, current
from ..._runtime.tensor import global_shape, held_layout, is_global, meta
from .layers import Layer, follows_transformers
from .parts import Fit, Form, Part, fitted

if TYPE_CHECKING:
    from .replicas import Lender

# transformers' implementations that can pass over a token, and need nothing from the host
_MASKING = "grouped_mm", "batched_mm", "auto"


class Routed:
    """The module's own code still does the computing, for the experts that a rank has."""

    lender: Lender | None = None  # if replicas with batches of their own share the experts

    def __init__(self, module: nn.Module, layer: Layer) -> None:
        self.module, self.layer = module, layer
        self.names: tuple[str, ...] = ()
        self.known: dict[object, Experts | None] = {}

    def find_weights(self) -> None:
        names = tuple(dict.fromkeys(_used_as(name) for name, _ in self.module.named_parameters()))
        if names != self.names:
            stacks = set(map(_used_as, self.layer.stacked))
            self.names, self.stacked = names, tuple(name in stacks for name in names)
            self.known = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "known": {}, "lender": None}

    @property
    def __wrapped__(self) -> Function:
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rank = current()
        lender = None if rank.config.is_trial else self.lender
        if not (lender or rank.world > 1):
            return self.__wrapped__(*args, **kwargs)
        given = self._positional(args, kwargs)
        form, weights = _form(given), self.weights()
        if lender is None and not self._can_route(rank, weights):
            return self.__wrapped__(*args, **kwargs)
        tokens = form and _flat(given, form)
        experts = (
            form
            and tokens
            and self.experts(form, tokens, weights, lender.dtype if lender else None)
        )
        if not (form and tokens and experts):
            self._report(lender)
            return self.__wrapped__(*args, **kwargs)
        if lender:
            out = lender.call(experts, form, tokens)
        else:
            out = dispatch(routed, (experts, *tokens, *weights), name="experts")
        leading = given[form.order.index(0)].shape[: form.leading]
        return out.reshape(*leading, *experts.row) if form.leading > 1 else out

    def _positional(self, args: Args, kwargs: Kwargs) -> Args:
        if not kwargs:
            return args
        bound = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        return () if bound.kwargs else bound.args

    def weights(self) -> list[Tensor]:
        """As the module would get them: perhaps cast, or with an adapter's update."""
        return [reduce(getattr, name.split("."), self.module) for name in self.names]  # type: ignore[misc]

    def _can_route(self, rank: Rank, weights: Sequence[Tensor]) -> bool:
        """If a plan shards each expert's matrices, every operator follows them by its own rule."""
        with no_dispatch():
            if not (rank.config.global_view or any(map(is_global, weights))):
                return False
            held = [held_layout(rank, meta.known_twin(rank, weight)) for weight in weights]
        used = [layout.in_use or layout for layout in held]
        if any(cut.axes for layout, n in zip(used, self.stacked) for cut in layout.cuts[n:]):
            return False
        return follows_transformers(self.module) or any(layout.axes for layout in used)

    def experts(
        self, form: Form, tokens: Tokens, weights: Sequence[Tensor], dtype: torch.dtype | None
    ) -> Experts | None:
        """None if the module does more than sum each token's results. It computes in `dtype`."""
        narrow = autocast_type(current().device.type)
        with no_dispatch():
            shapes = [(1, *global_shape(t)[1:]) for t in tokens] + [*map(global_shape, weights)]
            types = [t.dtype for t in tokens] + [_used_in(w, dtype) for w in weights]
            key = form, narrow, self.module.training, self._masks(), *shapes, *types
            if key not in self.known:
                like = [torch.empty(s, dtype=t, device="meta") for s, t in zip(shapes, types)]
                fit = self._fit(form, Tokens(*like[:3]), like[3:], narrow)
                self.known[key] = fit and self._experts(
                    fit, len(like[3 + self.stacked.index(True)])
                )
        return self.known[key]

    def _masks(self) -> bool:
        config = getattr(self.module, "config", None)
        return getattr(config, "_experts_implementation", None) in _MASKING

    def _fit(
        self, form: Form, tokens: Tokens, weights: Sequence[Tensor], narrow: torch.dtype | None
    ) -> Fit | None:
        # Cached plans hold the part, and must not keep a model's weights alive.
        part = Part(weakref.ref(self.module), self.names, self.stacked, form, {}, {})
        if not follows_transformers(self.module):
            return fitted(part, tokens, weights, narrow)
        counting = (path for path, m in self.module.named_modules() if "num_experts" in vars(m))
        part = replace(part, counters={f"{p}.num_experts".lstrip("."): "experts" for p in counting})
        return Fit(part, tuple(tokens.x.shape[1:]), None)

    def _experts(self, fit: Fit, count: int) -> Experts:
        masks = follows_transformers(self.module) and self._masks()
        masked = replace(fit.part, flags={"_is_expert_parallel": True}) if masks else None
        return Experts(fit.part, count, self.stacked, fit.row, fit.dtype, masked, fit.idle)

    def _report(self, lender: Lender | None) -> None:
        problem = (
            f"At {user_line()}, tokens cannot travel to the experts in "
            f"{self.layer.name or type(self.module).__name__!r}. For that, it must take tokens, "
            "their experts' indices and their gates, and only sum each token's gated results: no "
            "dropout, capacity, buffers or shared expert."
        )
        if lender:
            raise lender.refusal(problem)
        if self.layer.is_declared:
            warnings.warn(f"{problem} It runs operator by operator, which is slow.", stacklevel=1)


never_compile(Routed.__call__)


def routed_of(module: nn.Module) -> Routed | None:
    call = inspect.unwrap(module.forward, stop=lambda f: isinstance(f, Routed))
    return call if isinstance(call, Routed) else None


def _used_in(weight: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and weight.is_floating_point() else weight.dtype


def _used_as(name: str) -> str:
    """The attribute that a parameter serves, which differs under a parametrization."""
    return re.sub(r"(?<![^.])parametrizations\.([^.]+).*", r"\1", name)


def _form(given: Args) -> Form | None:
    """The tokens come first. The indices and the gates have one shape, and either order."""
    if len(given) != 3 or not all(isinstance(tensor, Tensor) for tensor in given):
        return None
    order = (0, 2, 1) if given[1].is_floating_point() else (0, 1, 2)
    x, ids, gates = (given[place] for place in order)
    is_index = not (ids.is_floating_point() or ids.dtype == torch.bool)
    if not (is_index and gates.is_floating_point() and x.is_floating_point()):
        return None
    shape = ids.shape
    leading = max(len(shape) - 1, 1)
    fits = shape and shape == gates.shape and x.shape[:leading] == shape[:leading]
    return Form(order, leading, len(shape) > 1) if fits else None


def _flat(given: Args, form: Form) -> Tokens:
    x, ids, gates = (given[place] for place in form.order)
    if not form.has_slots:
        return Tokens(x, ids[:, None], gates[:, None])
    if form.leading == 1:
        return Tokens(x, ids, gates)
    return Tokens(*(tensor.flatten(0, form.leading - 1) for tensor in (x, ids, gates)))
