"""What the entries of a `parallelize` plan mean: which modules they name, and how they shard."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache
from math import prod
from re import sub
from typing import Any, cast

import torch
from torch.nn.utils.parametrize import is_parametrized

from .._runtime.base import StrategyError, user_line
from .._runtime.base.torch_private import module_tables
from .._sharding.arrange import Counts, Malformed, check_counts
from .._sharding.layout import Axes, Axis, matrix_axes, merged

Spec = tuple[Axes, ...]  # the axes that shard each dimension of a tensor
LISTS = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential
_TRANSPARENT = "_checkpoint_wrapped_module", "_orig_mod"


@dataclass(frozen=True)
class Style:
    """One entry of a plan."""

    side: str | None = None  # the weight's dimension that is sharded: "out", "in" or "first"
    gathers: bool = False  # whether the output is gathered
    sequence: bool = False  # whether the module runs on a shard of the sequence
    inputs: Counts = ()  # of a strategy
    weight: tuple[int, ...] | None = None
    # "stack" for experts' weights, "layer" for the module that gets their tokens and gates
    experts: str | None = field(default=None, compare=False)


_STYLES = {
    name: style
    for names, style in {
        "colwise local_colwise packed_colwise unit_colwise": Style("out"),
        "colwise_rep colwise_gather_output embedding_colwise": Style("out", gathers=True),
        "rowwise rowwise_rep rowwise_split_input local_rowwise unit_rowwise": Style("in"),
        "packed_rowwise local_packed_rowwise embedding_rowwise": Style("in"),
        "grouped_gemm": Style("first", experts="stack"),
        "ep_dispatch_experts moe_tp_experts": Style(experts="layer"),
        "sequence_parallel": Style(gathers=True, sequence=True),
        # These mark where hand-written code must sum or unwrap. The engine knows that anyway.
        "replicate replicated_with_grad_allreduce local local_params gather all_reduce": Style(),
        "mla_kv_a_proj moe_identity_expert ep_router": Style(),
    }.items()
    for name in names.split()
}


def _refusal(pattern: str, problem: str) -> StrategyError:
    return StrategyError(f"parallelize at {user_line()} cannot use {pattern!r}. {problem}")


def _near(word: str, words: Any) -> str:
    return ", ".join(map(repr, get_close_matches(word, list(words), 3, 0)))


def _is_counts(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(type(count) is int for count in value)


def _style(pattern: str, value: Any, target: Any) -> Style:
    if isinstance(value, str):
        if value not in _STYLES:
            near = _near(value, _STYLES)
            raise _refusal(pattern, f"There is no style {value!r}. The nearest are {near}.")
        return _STYLES[value]
    if value and _is_counts(value):
        return Style(weight=tuple(value))
    if not (value and isinstance(value, (tuple, list)) and all(map(_is_counts, value))):
        raise _refusal(
            pattern,
            f"{value!r} is neither a style, such as 'colwise' or 'rowwise', nor a strategy, such "
            "as ((2, 1), (4, 1)).",
        )
    counts = tuple(map(tuple, value))
    if isinstance(target, torch.Tensor) and len(counts) == 1:
        return Style(weight=counts[0])
    if len(counts) == 1 or not weights_of(target):
        return Style(inputs=counts)
    if counts[2:] not in ((), ((counts[1][_sides(target, len(counts[1]))["out"]],),)):
        raise _refusal(pattern, f"In {value}, the bias must be sharded like the weight's outputs.")
    return Style(inputs=counts[:1], weight=counts[1])


def resolve(root: torch.nn.Module, plan: Mapping[str, Any], ep_size: int = 1) -> dict[str, Style]:
    """The style of each module, or lone parameter, by name. A later pattern overrides.

    With an `ep_size`, that says where the experts go, and their styles only mark them.
    """
    found, missed = _resolved(root, plan, ep_size != 1)
    _report_shortfall(root, plan, found, missed)
    tp_plan, ep_plan = (getattr(root, name, None) or {} for name in ("tp_plan", "ep_plan"))
    if ep_size != 1:
        for name, mark in _resolved(root, ep_plan, True)[0].items():
            if mark.experts:
                found[name] = replace(found.get(name, mark), experts=mark.experts)
    elif tp_plan and all(pattern in plan for pattern in tp_plan):
        # transformers leaves the experts, which are most of a model, to its other plan.
        marks = _resolved(root, ep_plan, False)[0]
        found |= marks if found.keys().isdisjoint(marks) else {}
    return found


def _resolved(
    root: torch.nn.Module, plan: Mapping[str, Any], only_marks: bool
) -> tuple[dict[str, Style], dict[str, tuple[str, Any]]]:
    """The styles, and the modules that a pattern seems to mean but does not shard."""
    modules = {name: base_of(m) for name, m in root.named_modules(remove_duplicate=False)}
    parameters = dict(root.named_parameters(remove_duplicate=False))
    # A Hugging Face model's own plan also covers its variants, and may be about its base model.
    own = {*(getattr(root, "tp_plan", None) or ()), *(getattr(root, "ep_plan", None) or ())}
    base = getattr(root, "base_model_prefix", "")
    # PEFT's wrapper passes that plan on, but keeps the model under a longer name.
    inner = next((name for name, m in modules.items() if hasattr(type(m), "tp_plan")), "")
    prefixes = dict.fromkeys(("", base, inner, f"{inner}.{base}".strip(".")))
    found: dict[str, Style] = {}
    missed: dict[str, str] = {}
    for pattern, value in plan.items():
        if not isinstance(pattern, str):
            raise _refusal(pattern, "The keys of a plan are patterns of submodule names.")
        spellings = [f"{prefix}.{pattern}" if prefix else pattern for prefix in prefixes]
        tries = (_matching(t, spelling) for spelling in spellings for t in (modules, parameters))
        matched: dict[str, Any] = next(filter(None, tries), {})
        is_own = any(spelling in own for spelling in spellings)
        if not matched and not is_own:
            names = (sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in modules if name)
            near = _near(pattern, dict.fromkeys(names))
            raise _refusal(pattern, f"It matches no submodule. The nearest names are {near}.")
        found |= (usable := _usable(pattern, value, matched, only_marks))
        missed |= dict.fromkeys(matched.keys() - usable.keys(), pattern)
        if is_own and _STYLES.get(str(value), Style()).side:  # A layer may be in a new container.
            loose = [*map(_loosened, spellings)]
            missed |= {n: pattern for spelling in loose for n in _matching(modules, spelling)}
    found |= _trained_copies(root, found)
    return found, {name: (pattern, modules.get(name)) for name, pattern in missed.items()}


def _unwrapped(name: str) -> str:
    """A name without the parts that activation checkpointing and `torch.compile` add to it."""
    return ".".join(part for part in name.split(".") if part not in _TRANSPARENT)


def _matching(table: Mapping[str, Any], pattern: str) -> dict[str, Any]:
    return {
        name: item
        for name, item in table.items()
        if fnmatchcase(name, pattern)
        or (not name.endswith(_TRANSPARENT) and fnmatchcase(_unwrapped(name), pattern))
    }


def matching_modules(root: torch.nn.Module, pattern: str) -> list[torch.nn.Module]:
    """The submodules that a pattern names, of which there must be one."""
    table = {name: module for name, module in root.named_modules(remove_duplicate=False) if name}
    if not (found := _matching(table, pattern)):
        raise _refusal(pattern, f"It names no submodule. The nearest are {_near(pattern, table)}.")
    return list(found.values())


def _loosened(pattern: str) -> str:
    """It also matches names that have more parts before the last."""
    head, _, last = pattern.rpartition(".")
    return f"{head}.*.{last}"


def _usable(
    pattern: str, value: Any, matched: Mapping[str, Any], only_marks: bool
) -> dict[str, Style]:
    styles = {name: _style(pattern, value, item) for name, item in matched.items()}
    styles |= {n: Style(experts=s.experts) for n, s in styles.items() if only_marks and s.experts}
    usable = {
        name: style
        for name, style in styles.items()
        if not (style.side or style.weight) or weights_of(matched[name])
    }
    if matched and not usable:
        name = next(iter(matched))
        kind = type(matched[name]).__name__
        raise _refusal(pattern, f"{name!r}, a {kind}, has no weight of its own to shard.")
    return usable


def _trained_copies(root: torch.nn.Module, found: Mapping[str, Style]) -> dict[str, Style]:
    """PEFT trains copies of the layers in its `modules_to_save`, which are sharded alike."""
    return {
        f"{name}.modules_to_save.{adapter}": replace(found[name], gathers=False)
        for name, module in root.named_modules()
        if name in found and isinstance(getattr(module, "modules_to_save", 0), torch.nn.ModuleDict)
        for adapter in cast(torch.nn.ModuleDict, module.modules_to_save)
    }


def _report_shortfall(
    root: torch.nn.Module,
    plan: Mapping[str, Any],
    found: Mapping[str, Style],
    missed: Mapping[str, tuple[str, Any]],
) -> None:
    where, kind = f"parallelize at {user_line()}", type(root).__name__
    if plan and not found:
        raise StrategyError(
            f"{where} would shard nothing: no pattern of the model's tp_plan, such as "
            f"{next(iter(plan))!r}, matches a submodule of this {kind}. Write a plan for its names."
        )
    planned = {id(w) for name in found for w in weights_of(target_of(root, name))}
    left = {}
    for name, (pattern, module) in missed.items():
        matrices = [] if module is None else [id(w) for w in module.parameters() if w.ndim > 1]
        if matrices and planned.isdisjoint(matrices):
            left[name] = pattern
    for name, pattern in sorted(left.items())[:1]:
        more = f", or {len(left) - 1} more like it" * (len(left) > 1)
        warnings.warn(
            f"{where}: {pattern!r} does not shard {name!r}{more}, which is wrapped or has no "
            "weight of its own. Name the layers that hold the weights in the plan.",
            stacklevel=1,
        )


def base_of(module: Any) -> Any:
    """The layer whose weights a style means, inside PEFT's wrappers and torch's."""
    for name in (*_TRANSPARENT, "base_layer", "original_module"):
        if isinstance(module, torch.nn.Module) and name in module_tables(module)[2]:
            return base_of(getattr(module, name))
    return module


def target_of(root: torch.nn.Module, name: str) -> Any:
    """The submodule or parameter with this name, or None if the model no longer has it."""
    target: Any = root
    for part in filter(None, name.split(".")):
        target = getattr(target if hasattr(target, part) else base_of(target), part, None)
    is_computed = isinstance(target, torch.Tensor) and not isinstance(target, torch.nn.Parameter)
    return None if is_computed else base_of(target)


def weights_of(target: Any) -> list[Any]:
    """A lone parameter, or a module's own, with those that a parametrization has taken over.

    Those with the most dimensions come first, and of them the largest.
    """
    if isinstance(target, torch.Tensor):
        return [target]
    holders = [target, *(target.parametrizations.values() if is_parametrized(target) else ())]
    own = (p for holder in holders for p in holder.parameters(recurse=False) if p.ndim)
    return sorted(own, key=lambda p: (-p.ndim, -p.numel()))


def has_forward(module: torch.nn.Module) -> bool:
    return type(module).forward is not torch.nn.Module.forward


def is_table(target: Any) -> bool:
    kinds = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return isinstance(target, kinds) or hasattr(target, "embedding_table")


def _sides(target: Any, ndim: int) -> dict[str, int]:
    """Which dimension of a weight belongs to the outputs, and which to the inputs."""
    conv1d = type(target).__name__ == "Conv1D"  # GPT-2's Linear
    if ndim == 1:
        out, into = 0, 0
    elif conv1d or is_table(target) or getattr(target, "transposed", False):
        out, into = 1, 0
    elif hasattr(target, "kernel_size"):
        out, into = 0, 1
    else:
        out, into = ndim - 2, ndim - 1
    return {"out": out, "in": into, "first": 0}


def group_size(tp_size: int | None, world: int) -> int:
    """How many ranks share one copy of the weights."""
    return tp_size if tp_size and world > 1 else world


def copy_axes(tp_size: int | None, world: int) -> Axes:
    """The axis of data parallelism."""
    size = group_size(tp_size, world)
    return merged([Axis(size, world // size)])


@lru_cache(maxsize=256)
def _matrix(counts: tuple[int, ...], size: int) -> Spec:
    if size % prod(counts):
        raise Malformed(f"It uses {prod(counts)} devices, which does not divide {size}.")
    return tuple(matrix_axes(counts, size // prod(counts)))


def strategy_specs(target: Any, style: Style, size: int) -> tuple[list[Spec], Spec]:
    """The specs of the inputs and the weight. The device matrix starts with the input's counts."""
    entries = (*style.inputs, *filter(None, [style.weight]))
    check_counts(entries, [len(entry) for entry in entries])
    if style.weight is None:
        return [_matrix(entry, size) for entry in style.inputs], ()
    ndim = weights_of(target)[0].ndim
    if len(style.weight) != ndim:
        raise Malformed(f"The weight has {ndim} dimensions but {len(style.weight)} counts.")
    if not style.inputs:
        return [], _matrix(style.weight, size)
    (first,), own = style.inputs, list(style.weight)
    if is_table(target):
        axes = _matrix((*first, *own), size)
        return [axes[: len(first)]], axes[len(first) :]
    by_channel = hasattr(target, "kernel_size") or hasattr(target, "num_features")
    channel = 1 if by_channel and len(first) > 1 else len(first) - 1
    into = _sides(target, ndim)["in"]
    if not first or first[channel] != own.pop(into):
        raise Malformed("The input and the weight must shard their common dimension alike.")
    axes = _matrix((*first, *own), size)
    weight = list(axes[len(first) :])
    weight.insert(into, axes[channel])
    return [axes[: len(first)]], tuple(weight)


def weight_specs(name: str, target: Any, style: Style, size: int) -> list[tuple[Any, Spec]]:
    """The parameters and buffers that a style shards among `size` ranks, and how."""
    if (style.side or style.weight) and not weights_of(target):
        return []
    try:
        spec = strategy_specs(target, style, size)[1]
    except Malformed as why:
        strategy = (*style.inputs, style.weight) if style.weight else style.inputs
        raise _refusal(name, f"Its strategy is {strategy}. {why}") from None
    if not (style.side or spec):
        return []
    weights = weights_of(target)
    ndim, shape = weights[0].ndim, weights[0].shape
    sides = _sides(target, ndim)
    if style.side:
        if style.side == "in" and ndim == 1:
            return []
        spec = tuple(_matrix((size,), size)[0] * (d == sides[style.side]) for d in range(ndim))
    # Biases and running statistics go with the outputs.
    width, cut = shape[sides["out"]], (spec[sides["out"]],)
    others = [p for p in weights if p.ndim < ndim]
    others += [] if isinstance(target, torch.Tensor) else target.buffers(recurse=False)
    vectors = [(t, cut) for t in others if tuple(t.shape) == (width,)]
    # A scale such as weight_norm's is broadcast along some dimensions of the weight.
    return vectors + [
        (p, tuple(() if n == 1 < full else axes for n, full, axes in zip(p.shape, shape, spec)))
        for p in weights
        if p.ndim == ndim
    ]
