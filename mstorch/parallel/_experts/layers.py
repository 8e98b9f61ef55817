"""Which of a model's weights belong to experts."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ..._runtime.base import ParallelError, user_line
from ..._runtime.dispatch import takes
from ..._runtime.tensor import global_shape
from .._styles import Style, target_of

_LISTS = nn.ModuleList, nn.ModuleDict


class Layer(NamedTuple):
    """One layer's experts."""

    name: str  # of the module that has them
    stacked: tuple[str, ...]  # its weights whose first dimension counts them; none in a list
    is_routed: bool = False  # whether its call takes tokens, their choices and their gates


def follows_transformers(module: nn.Module) -> bool:
    """transformers builds such experts to run on any number of themselves."""
    return hasattr(module, "_is_expert_parallel") and hasattr(module, "num_experts")


def find(root: nn.Module, styles: Mapping[str, Style], ep_size: int) -> list[Layer]:
    """Those that a style marks, those of transformers, or else the modules that are called so."""
    modules = dict(root.named_modules())
    declared = {name for name, style in styles.items() if style.experts == "layer"}
    declared = {name for name, m in modules.items() if name in declared or follows_transformers(m)}
    named: dict[str, list[str]] = {name: [] for name in modules if name in declared}
    for name in (name for name, style in styles.items() if style.experts == "stack"):
        is_weight = isinstance(target_of(root, name), Tensor)
        holders = (holder for holder in declared if name.startswith(f"{holder}.") or not holder)
        holder = max(holders, key=len, default=name.rpartition(".")[0]) if is_weight else name
        named.setdefault(holder, []).extend([name.removeprefix(holder).lstrip(".")] * is_weight)
    if not named and ep_size > 1:
        called = [name for name in modules if name.rpartition(".")[2] == "experts"]
        typed = [name for name, m in modules.items() if type(m).__name__.endswith("Experts")]
        named = {name: [] for name in called or typed}
    each = (
        _layers(name, modules[name], named[name], name in declared)
        for name in named
        if name in modules
    )
    layers = [layer for found in each for layer in found]
    if ep_size > 1 and not layers:
        raise ParallelError(
            f"parallelize at {user_line()} finds no experts in this {type(root).__name__} to "
            f"spread over ep_size={ep_size} ranks. In the plan, give 'grouped_gemm' to their "
            "stacked weights, or 'ep_dispatch_experts' to the module or list that has them."
        )
    return layers


def _layers(name: str, module: nn.Module, named: list[str], is_declared: bool) -> Iterator[Layer]:
    weights = {key: global_shape(weight) for key, weight in module.named_parameters()}
    own = {key: shape for key, shape in weights.items() if shape and "." not in key}
    if not named and (isinstance(module, _LISTS) or all(len(s) < 3 for s in weights.values())):
        lists = [key for key, m in module.named_modules() if isinstance(m, _LISTS) and len(m) > 1]
        if lists and weights:
            yield Layer(f"{name}.{lists[0]}".strip("."), ())
            return
    first = weights[named[0]] if named else max((own or weights).values(), key=len, default=())
    if len(first) < (1 if named or (is_declared and own) else 3):
        return
    is_routed = is_declared and _takes_three(module)
    # A vector with as many entries as there are experts may as well be one that they share.
    alike = [key for key, shape in weights.items() if shape[:1] == first[:1]]
    alike = [key for key in alike if len(weights[key]) >= min(len(first), 2)]
    stacked = tuple(dict.fromkeys([*named, *(alike if is_routed or not named else ())]))
    counts = {weights[key][:1] for key in stacked}
    if follows_transformers(module):
        counts.add((vars(module)["num_experts"],))
    yield Layer(name, stacked, is_routed and len(counts) == 1)


def _takes_three(module: nn.Module) -> bool:
    return takes(inspect.unwrap(type(module).forward), 4, ())
