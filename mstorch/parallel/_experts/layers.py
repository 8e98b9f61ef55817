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
    is_declared: bool = False  # whether a plan says so, or it only has as many parameters


def follows_transformers(module: nn.Module) -> bool:
    """transformers builds such experts to run on any number of themselves."""
    return hasattr(module, "_is_expert_parallel") and hasattr(module, "num_experts")


def find(root: nn.Module, styles: Mapping[str, Style], ep_size: int) -> list[Layer]:
    """Those that a style marks, those of transformers, or else the modules that are called so."""
    modules = dict(root.named_modules())
    names = {id(module): name for name, module in modules.items()}

    def unwrapped(name: str) -> str:
        return names[id(target_of(root, name))]

    marked = [(name, style.experts, target_of(root, name)) for name, style in styles.items()]
    marked = [entry for entry in marked if entry[1] and entry[2] is not None]
    weights = [name for name, _, target in marked if isinstance(target, Tensor)]
    declared = {unwrapped(n) for n, mark, _ in marked if mark == "layer" and n not in weights}
    declared |= {name for name, module in modules.items() if follows_transformers(module)}
    named: dict[str, list[str]] = {name: [] for name in modules if name in declared}
    for name in (name for name, mark, _ in marked if mark == "stack"):
        if name not in weights:
            named.setdefault(unwrapped(name), [])
            continue
        parent, _, last = name.rpartition(".")
        parent = unwrapped(parent)
        holders = (each for each in declared if f"{parent}.".startswith(f"{each}.") or not each)
        holder = max(holders, key=len, default=parent)
        named.setdefault(holder, []).append(f"{parent[len(holder) :]}.{last}".lstrip("."))
    if not named and ep_size > 1:
        called = (n for n, m in modules.items() if _is_called_experts(n, m))
        named = {unwrapped(name): [] for name in called}
    layers = [
        layer
        for name in named
        for layer in _layers(name, modules[name], named[name], name in declared)
    ]
    if ep_size > 1 and not layers:
        raise ParallelError(
            f"parallelize at {user_line()} finds no experts in this {type(root).__name__} to "
            f"spread over ep_size={ep_size} ranks. In the plan, give 'grouped_gemm' to their "
            "stacked weights, or 'ep_dispatch_experts' to the module or list that has them."
        )
    return layers


def _is_called_experts(name: str, module: nn.Module) -> bool:
    return name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")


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
    is_routed = _takes_three(module)
    # A vector with as many entries as there are experts may as well be one that they share.
    alike = [key for key, shape in weights.items() if shape[:1] == first[:1]]
    alike = [key for key in alike if len(weights[key]) >= min(len(first), 2)]
    stacked = tuple(dict.fromkeys([*named, *(alike if is_routed or not named else ())]))
    counts = {weights[key][:1] for key in stacked}
    if follows_transformers(module):
        counts.add((vars(module)["num_experts"],))
    yield Layer(name, stacked, is_routed and len(counts) == 1, is_declared)


def _takes_three(module: nn.Module) -> bool:
    return takes(inspect.unwrap(type(module).forward), 4, ())
