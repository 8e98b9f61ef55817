"""`pp_size`: which of a Module's parts goes to which stage."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from torch import Tensor, nn

from .._runtime.base import StrategyError, user_line
from .._runtime.pipeline import members_of
from ._styles import LISTS, has_forward, matching_modules

Marks = dict[nn.Module, int]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _has_list(module: nn.Module) -> bool:
    return any(isinstance(inner, LISTS) and _size(inner) for inner in module.modules())


def _parts(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """The items of the outermost lists, each with its list, and what lies beside those."""
    for child in module.children():
        if isinstance(module, LISTS) and has_forward(child):
            yield child, module
        elif _has_list(child) or not has_forward(child):
            yield from _parts(child)
        else:
            yield child, None


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """The items of the outermost lists in which a class comes more than once."""
    parts = [(part, holder) for part, holder in _parts(root) if _size(part)]
    kinds = Counter((type(part), holder) for part, holder in parts)
    repeating = {holder for (_, holder), count in kinds.items() if holder is not None and count > 1}
    return [part for part, holder in parts if holder in repeating]


def _blocks(root: nn.Module, wanted: int) -> list[nn.Module]:
    """The repeated blocks. If those are too few, all parts count, and then parts of the largest."""
    parts, blocks = [pair for pair in _parts(root) if _size(pair[0])], repeated_blocks(root)
    if len(blocks) < wanted:
        blocks = [part for part, holder in parts if isinstance(holder, nn.ModuleList)]
    if len(blocks) < wanted:
        blocks = [part for part, _ in parts]
    while len(blocks) < wanted and (divisible := [*filter(_has_list, blocks)]):
        at = blocks.index(largest := max(divisible, key=_size))
        blocks[at : at + 1] = [part for part, _ in _parts(largest) if _size(part)]
    return list(dict.fromkeys(blocks))


def _balanced(sizes: Sequence[int], count: int) -> list[int]:
    """For each item, its number among `count` runs of about equal size, none of them empty."""
    sums, runs = [0, *accumulate(sizes)], list[int]()
    for run in range(count):
        start, left = len(runs), count - run
        goal = sums[start] + (sums[-1] - sums[start]) / left
        ends = range(len(sizes) - left + 1, start, -1)
        runs += [run] * (min(ends, key=lambda end: abs(sums[end] - goal)) - start)
    return runs


def balanced_marks(root: nn.Module, stages: int, interleaves: bool) -> Marks:
    blocks, where = _blocks(root, stages), f"parallelize at {user_line()}"
    if len(blocks) < stages:
        raise StrategyError(
            f"{where} finds {len(blocks)} submodules with weights in this {type(root).__name__}, "
            f"too few for pp_size={stages}. Use fewer stages, or name them with stages=."
        )
    if interleaves and len(blocks) < 2 * stages:
        interleaves = False
        warnings.warn(
            f"{where} uses the schedule '1f1b': 'interleaved' needs two blocks for each of the "
            f"{stages} stages, and there are {len(blocks)}.",
            stacklevel=1,
        )
    chunks = _balanced([*map(_size, blocks)], stages * (1 + interleaves))
    return {block: chunk % stages for block, chunk in zip(blocks, chunks)}


def named_marks(root: nn.Module, patterns: Mapping[str, int], stages: int) -> Marks:
    """Of several patterns that match a module, the last one holds."""
    marks, where = Marks(), f"parallelize at {user_line()}"
    for pattern, stage in patterns.items():
        if type(stage) is not int or not 0 <= stage < stages:
            raise StrategyError(
                f"{where} cannot put {pattern!r} on stage {stage!r}. With pp_size={stages}, the "
                f"stages are 0 to {stages - 1}."
            )
        for module in matching_modules(root, pattern):
            parts = [module] if has_forward(module) else [part for part, _ in _parts(module)]
            marks |= dict.fromkeys(parts, stage)
    return marks


def regions(root: nn.Module, marks: Marks) -> Iterator[tuple[nn.Module, int, bool]]:
    """Each module with its stage, and whether it is outermost among those that have one stage.

    A module without a mark takes that of the one around it, or else of the one before it.
    """
    latest = 0

    def visit(
        module: nn.Module, outer: int | None, is_inner: bool
    ) -> Iterator[tuple[nn.Module, int, bool]]:
        nonlocal latest
        stage = marks.get(module, outer)
        latest = latest if stage is None else stage
        is_unit = not is_inner and module is not root and has_forward(module)
        is_unit = is_unit and all(marks.get(m, stage) == stage for m in module.modules())
        yield module, latest, is_unit
        for child in module.children():
            yield from visit(child, stage, is_inner or is_unit)

    return visit(root, None, False)


def homes(root: nn.Module, marks: Marks) -> dict[int, tuple[Tensor, int]]:
    """By their ids, the parameters and saved buffers, each with the stage of its first module."""
    found: dict[int, tuple[Tensor, int]] = {}
    for module, stage, _ in regions(root, marks):
        for member in members_of([module]):
            found.setdefault(id(member.tensor), (member.tensor, stage))
    return found
