"""Per-rank tensors that do not say where they belong, such as MindSpore's.

Nothing in such a file tells a slice from a whole tensor. So the values must bear out the strategy:
copies are equal, different blocks are not, and a replicated tensor is the same everywhere.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

import torch

from .._runtime.base import listing, user_line
from .._runtime.state.process_group import switched_on
from .._sharding.layout import Layout, Shape, block_of, full_box
from ._placements import Placement, Placements
from ._replicas import ALLOW_DRIFT, checksum
from ._stored import CheckpointError, StoredTensor, blocks, bytes_of
from ._strategy_files import AnyStrategies

ByRank = Mapping[int, StoredTensor]
_Print = tuple[Shape, torch.dtype, tuple[int, ...]]

_SAMPLE_BYTES = 2**16
_SCALES = {"moving_mean": "gamma", "moving_variance": "gamma"}  # of BatchNorm's statistics
_SCALES |= dict.fromkeys(("running_mean", "running_var"), "weight")
_GIVE_STRATEGY = (
    "Give the job's strategy file: --strategy, src_strategy_file or train_strategy_filename."
)


def is_foreign(value: object) -> bool:
    """Whether it is from a file, as it is stored or as a Parameter, and has none of our notes."""
    if isinstance(value, StoredTensor):
        return not (value.slice_of or value.resume)
    return getattr(value, "_resume", None) == "" and not getattr(value, "_slice_of", None)


def _in_full(stored: StoredTensor) -> _Print:
    return stored.shape, stored.dtype, (checksum(stored),)


def _by_ends(stored: StoredTensor) -> _Print:
    """A fingerprint from the first and the last rows."""
    rows = max(1, _SAMPLE_BYTES // max(1, stored.row_bytes))
    if not stored.shape or stored.shape[0] <= 2 * rows:
        return _in_full(stored)
    rest, ends = full_box(stored.shape[1:]), (0, stored.shape[0] - rows)
    parts = (stored.part((slice(start, start + rows), *rest)) for start in ends)
    return stored.shape, stored.dtype, tuple(map(checksum, parts))


def _is_uniform(stored: StoredTensor) -> bool:
    """Whether it holds one value throughout, so that its slices look like one another."""
    first, size = b"", stored.dtype.itemsize
    for box in blocks(full_box(stored.shape), stored.row_bytes, _SAMPLE_BYTES):
        data = bytes(bytes_of(stored.read(box)))
        first = first or data[:size]
        if data != first * (len(data) // size):
            return False
    return True


def differ(tensors: ByRank, in_full: bool = True) -> bool:
    ways = (_by_ends, _in_full) if in_full else (_by_ends,)
    return len(tensors) > 1 and any(len(set(map(way, tensors.values()))) > 1 for way in ways)


def _refusal(problem: str) -> CheckpointError:
    return CheckpointError(f"At {user_line()}, the ranks' tensors cannot be merged: {problem}")


def _unequal_copies(finding: str) -> None:
    if not switched_on(ALLOW_DRIFT):
        raise _refusal(
            f"{finding}. The strategy or some files are of another job or step, or the files are "
            f"out of order. If the copies have only drifted apart, set {ALLOW_DRIFT}=1."
        )
    warnings.warn(f"Merging at {user_line()} takes the first, although {finding}.", stacklevel=4)


def require_equal_copies(name: str, slices: ByRank, layout: Layout) -> ByRank:
    """Returns one copy of each block."""
    holders: dict[int, list[int]] = {}
    for rank in slices:
        holders.setdefault(block_of(layout.axes, rank), []).append(rank)
    for first, *others in holders.values():
        wanted = _by_ends(slices[first]) if others else None
        if stray := [rank for rank in others if _by_ends(slices[rank]) != wanted]:
            _unequal_copies(
                f"the ranks {first} and {stray[0]} should hold the same slice of {name}, and do not"
            )
    return {first: slices[first] for first, *_ in holders.values()}


def require_unequal_blocks(name: str, parts: ByRank) -> None:
    """Only blocks of one value, as of zeros, are equal by chance."""
    alike: dict[_Print, list[int]] = {}
    for rank, stored in parts.items():
        alike.setdefault(_by_ends(stored), []).append(rank)
    for group in alike.values():
        first: dict[_Print, int] = {}
        for rank in group if group[1:] else ():
            twin = first.setdefault(_in_full(parts[rank]), rank)
            if twin != rank and not _is_uniform(parts[rank]):
                raise _refusal(
                    f"the ranks {twin} and {rank} should hold different slices of {name}, and hold "
                    "the same. The strategy is of another job, or the files were saved with "
                    "integrated_save=True. Then each is whole, and needs no strategy."
                )


@dataclass
class UnnotedTensors:
    """What per-rank tensors turn out to be. Making one refuses those that could come out wrong."""

    tensors: Mapping[str, ByRank]
    strategies: AnyStrategies | None
    has_notes: bool  # Other tensors of these files have notes, so mstorch wrote them.
    for_net: bool  # A net's shapes will show up a slice that was taken for a whole tensor.
    sliced: dict[str, tuple[ByRank, Layout]] = field(default_factory=dict)
    whole: dict[str, ByRank] = field(default_factory=dict)
    per_rank: list[str] = field(default_factory=list)  # whole, and each rank has its own value

    def __post_init__(self) -> None:
        guessed = []
        for name in self.tensors:
            held, layout, is_shape_known = self._place(name)
            if not layout or not layout.axes:
                self.whole[name] = held
                continue
            self.sliced[name] = held, layout
            parts = require_equal_copies(name, held, layout)
            if not is_shape_known and len(parts) > 1:
                require_unequal_blocks(name, parts)
                guessed.append(parts)
        if guessed and not any(map(differ, guessed)):
            raise _refusal(
                f"all that the strategy shards, such as {next(iter(self.sliced))}, are the same on "
                "all ranks, so they may be whole. If so, give no strategy."
            )
        for name in self.whole:
            self._check_whole(name)

    def _place(self, name: str) -> tuple[ByRank, Layout | None, bool]:
        """The ranks whose tensor counts, its layout, and whether the strategy has its shape."""
        held, strategies = self.tensors[name], self.strategies
        if isinstance(strategies, Placements):
            return (held, None, True) if self.has_notes else self._place_by(strategies, name)
        layout = strategies.layout_of(name) if strategies else None
        is_whole = layout and {stored.shape for stored in held.values()} == {layout.shape}
        return held, None if is_whole else layout, True

    def _shape_of(self, name: str) -> Shape:
        return next(iter(self.tensors[name].values())).shape

    def _place_by(self, job: Placements, name: str) -> tuple[ByRank, Layout | None, bool]:
        held, listed = self.tensors[name], job.listed_as(name)
        if listed is None or (listed != name and not self._follows(job, name, listed)):
            return held, None, True
        stage, entry = job.owner(listed)
        held = {rank: stored for rank, stored in held.items() if rank // job.stage_size == stage}
        if not held:
            raise _refusal(f"{name} belongs to stage {stage}, and none of its files has it.")
        local = next(iter(held.values())).shape
        if {stored.shape for stored in held.values()} == {entry.shape}:
            return held, None, True
        entry = self._for_gradient_sum(name, entry)
        layout = entry.layout(name, entry.global_shape(local), job.device_num)
        return held, layout, entry.shape is not None

    def _follows(self, job: Placements, state: str, weight: str) -> bool:
        """Whether state that has no entry is sharded like its parameter."""
        if weight not in self.tensors:
            return len(self._shape_of(state)) == len(job.owner(weight)[1].axes)
        held, own = self.tensors[weight], self.tensors[state]
        return all(own[rank].shape == held[rank].shape for rank in own.keys() & held.keys())

    def _for_gradient_sum(self, name: str, entry: Placement) -> Placement:
        """Accumulated gradients are listed with the optimizer's shards even if they have none."""
        prefix, _, weight = name.partition(".")
        if prefix != "accu_grads" or not entry.spread:
            return entry
        if weight not in self.tensors:
            raise _refusal(f"only {weight} could tell how {name} is sharded, and no file has it.")
        has_shards = self._shape_of(name) == self._shape_of(weight)
        return entry if has_shards else replace(entry, spread=())

    def _is_listed(self, name: str) -> bool:
        """Whether the strategy says that it is whole."""
        job = self.strategies
        if not isinstance(job, Placements):
            layout = job.layout_of(name) if job else None
            return layout is not None and layout.shape == self._shape_of(name)
        listed = job.listed_as(name)
        return listed is not None and (listed == name or not job.owner(listed)[1].is_sharded)

    def _is_statistic(self, name: str) -> bool:
        """BatchNorm's are per rank in data-parallel jobs. They are whole if they fit its scale."""
        head, dot, last = name.rpartition(".")
        scale = head + dot + _SCALES.get(last, "")
        if last not in _SCALES or scale not in self.tensors:
            return last == "num_batches_tracked" or (last in _SCALES and not self.strategies)
        shape = self.sliced[scale][1].shape if scale in self.sliced else self._shape_of(scale)
        return all(stored.shape == shape for stored in self.whole[name].values())

    def _check_whole(self, name: str) -> None:
        held = self.whole[name]
        first = next(iter(held.values()))
        is_sure = self.has_notes or not first.shape or self._is_statistic(name)
        is_listed = self._is_listed(name)
        if not differ(held, in_full=not (is_sure or is_listed)):
            if not (is_sure or is_listed or self.for_net):
                self._refuse_if_uniform(name, first)
        elif is_sure:
            self.per_rank.append(name)
        elif is_listed:
            _unequal_copies(f"the strategy leaves {name} whole, and the ranks differ in it")
        else:
            reason = (
                "The strategy does not list it: it is truncated or of another job, or was saved "
                "with only_trainable_params."
            )
            raise _refusal(
                f"the ranks {listing([*held][:8])} differ in {name}, so each may hold a slice of "
                f"it. {reason if self.strategies else _GIVE_STRATEGY} For one rank's values as "
                "they are, read its file alone."
            )

    def _refuse_if_uniform(self, name: str, stored: StoredTensor) -> None:
        """Where a job shards some tensors, equal copies of one value are no sign of a whole one."""
        is_doubtful = prod(stored.shape) > 1 and not name.startswith("learning_rate")
        if self.sliced and is_doubtful and _is_uniform(stored):
            weight = self.sliced.get(name.partition(".")[2])
            if not weight or weight[1].shape != stored.shape:
                raise _refusal(
                    f"{name} holds one value throughout, and the strategy does not list it, so it "
                    "may be a slice. Give a strategy that does, or load the files into a net with "
                    "load_distributed_checkpoint."
                )
