"""From a tape to the work of its replay: what is checked first, and what need not run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from ..base import Effect
from ..base.kernel_facts import kernel_of
from ..base.torch_private import Overload
from ..comm import exchange, finish_message, start_message
from ..tensor import generator
from .recorder import READS_VALUE, read_values
from .tape import Entry, Expected, Origin, Refusal, Symbol, Tape, View, views_in

_aten = torch.ops.aten
# Bytes of messages that a replay keeps while it may be given up, besides a tenth of the weights.
_KEPT_FOR_READS, _KEPT_FOR_ANSWERS = 2**24, 2**18


def is_blank(entry: Entry) -> bool:
    """A copy from pinned memory may still be running when the next one is made."""
    is_kernel = isinstance(entry.func, Overload) and not entry.kwargs.get("pin_memory")
    return is_kernel and kernel_of(entry.func).is_blank


@dataclass
class Work:
    tape: Tape
    parts: list[list[Entry]]
    in_graphs: bool = False  # whether its kernels go into CUDA graphs
    trial: int = 0  # how many of the first entries may run before the replay is given up
    fresh: set[int] = field(default_factory=set)  # memories that each call must have for itself
    folded: set[int] = field(default_factory=set)  # memories whose value is known
    blanks: set[int] = field(default_factory=set)  # memories that are made where first used
    homes: dict[int, tuple[int, int]] = field(default_factory=dict)  # in another, at which byte

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in self.parts for entry in part]

    def placed(self, view: View) -> View:
        if view.memory not in self.homes:
            return view
        memory, start = self.homes[view.memory]
        return replace(view, memory=memory, offset=view.offset + start // view.dtype.itemsize)

    def is_made(self, view: View) -> bool:
        return self.tape.memories[view.memory].origin is Origin.MADE

    def lasts(self, entry: Entry) -> bool:
        """Whether running it twice would differ from running it once."""
        is_lasting = entry.effect in (Effect.LASTS, Effect.KEEPS) or "generator" in entry.kwargs
        return is_lasting or not all(map(self.is_made, entry.writes))

    def keep(self, kept: Iterable[Entry]) -> None:
        chosen = set(map(id, kept))
        self.parts = [[entry for entry in part if id(entry) in chosen] for part in self.parts]


def rewritten(tape: Tape, private: set[int]) -> Work:
    """`private` are the lasting memories that only the engine has, such as its buckets."""
    work = Work(tape, [list(part.entries) for part in tape.parts])
    results = [part.results for part in tape.parts], [*tape.grads.values()]
    kept = (view for entry in tape.entries if entry.effect is Effect.KEEPS for view in entry.views)
    work.fresh = {view.memory for view in (*views_in(results), *kept)}
    for entry in tape.entries:
        if any(tape.memories[view.memory].origin is Origin.CONSTANT for view in entry.writes):
            raise Refusal("writes to a tensor that was made outside torch", entry.line)
    _exchange_first(work.parts[0])
    _fold_constants(work)
    _drop_unused(work)
    _join_draws(work)
    _find_trial(work)
    _compute_in_place(work, private)
    return work


def _exchange_first(entries: list[Entry]) -> None:
    """What the ranks tell each other is known beforehand, and may decide against this tape."""
    first = next((i for i, entry in enumerate(entries) if entry.communicates), 0)
    if entries and entries[first].func is exchange:
        entries.insert(0, entries.pop(first))


def _fold_constants(work: Work) -> None:
    memories = work.tape.memories
    known = {number for number, memory in enumerate(memories) if memory.value is not None}
    work.folded = known - work.fresh
    work.blanks = {entry.makes[0].memory for entry in work.entries if is_blank(entry)}
    done = work.folded | work.blanks
    work.keep(e for e in work.entries if not (e.makes and e.makes[0].memory in done))


def _is_harmless(entry: Entry) -> bool:
    """Any other kernel may fail, and so be a check of the user's."""
    if not isinstance(op := entry.func, Overload) or entry.writes or entry.is_random:
        return False
    return entry.effect is None and (torch.Tag.pointwise in op.tags or kernel_of(op).takes_form)


def _drop_unused(work: Work) -> None:
    used, kept = set[object](work.fresh), []
    for entry in reversed(work.entries):
        if entry.effect is Effect.PEEKS and entry.result not in used:
            continue
        if not _is_harmless(entry) or any(view.memory in used for view in entry.makes):
            used.update(view.memory for view in entry.views)
            used.update(arg for arg in entry.args if isinstance(arg, Symbol))
            kept.append(entry)
    work.keep(kept)


def _join_draws(work: Work) -> None:
    """Between two draws, the generator need not go back to torch unless something looks at it."""
    dropped: set[int] = set()
    for part in work.parts:
        start = stop = None
        for entry in part:
            if entry.func is generator.stop_drawing:
                stop = entry
            elif entry.func is not generator.start_drawing:
                is_free = entry.effect in (None, Effect.READS) and not entry.is_random
                stop = stop if is_free else None
            elif start and stop and entry.args == start.args and not _is_used(entry, part):
                dropped, stop = dropped | {id(stop), id(entry)}, None
            else:
                start, stop = entry, None
    work.keep(entry for entry in work.entries if id(entry) not in dropped)


def _is_used(start: Entry, entries: list[Entry]) -> bool:
    return any(entry.effect is Effect.DRAWS and start.result in entry.args for entry in entries)


def _is_read(entry: Entry) -> bool:
    is_kernel = isinstance(entry.func, Overload) or entry.func is read_values
    return is_kernel and isinstance(entry.result, Expected)


def _undoable(work: Work) -> Iterator[Entry]:
    """The first entries, up to one that has a lasting effect or writes to a message's answer."""
    arrived: set[int] = set()
    for entry in work.parts[0]:
        if entry.func is finish_message:
            arrived |= entry.written | {view.memory for view in entry.makes}
        elif work.lasts(entry) or entry.written & arrived:
            return
        yield entry


def _find_trial(work: Work) -> None:
    """The checks that come before the first lasting effect may fail. No later read may be one."""
    kept, in_trial, size = set[int](), set[int](), 0
    for_reads = _KEPT_FOR_READS + work.tape.lasting_bytes // 10
    for number, entry in enumerate(_undoable(work)):
        if entry.func in (start_message, finish_message):
            new = {view.memory for view in entry.views if work.is_made(view)} - kept
            size, kept = size + sum(work.tape.memories[n].size for n in new), kept | new
        most = for_reads if _is_read(entry) else _KEPT_FOR_ANSWERS
        if isinstance(entry.result, Expected) and size <= most:
            work.trial, in_trial = number + 1, kept
    work.fresh |= in_trial
    for entry in filter(_is_read, work.entries[work.trial :]):
        raise Refusal(f"{READS_VALUE}, when it is too late to go another way", entry.line)


def _uses(entries: list[Entry]) -> dict[int, list[tuple[int, range]]]:
    """For each memory, the numbers of the entries that use it, and which of its bytes."""
    uses = defaultdict(list)
    for number, entry in enumerate(entries):
        for view in entry.views:
            uses[view.memory].append((number, view.span))
    return uses


def _is_idle(uses: list[tuple[int, range]], times: range, span: range) -> bool:
    """A message in flight uses its memory again at its wait, and so counts too."""
    during = (other for number, other in uses if number in times)
    return not any(other.start < span.stop and span.start < other.stop for other in during)


def _compute_in_place(work: Work, private: set[int]) -> None:
    """A result that is only copied elsewhere, as a gradient is to its bucket, is computed there."""
    entries, split = work.entries, len(work.parts[0])
    uses, dropped, targets = _uses(entries), set[int](), private | work.blanks
    for number, entry in enumerate(entries):
        if entry.func is not _aten.copy_.default or len(entry.reads) != 2:
            continue
        target, source = entry.reads
        (made, _), (last, _) = uses[source.memory][0], uses[source.memory][-1]
        if last != number or made < work.trial or made < split <= number:
            continue
        is_free = target.memory in targets and target.memory not in work.homes
        is_free = is_free and _is_idle(uses[target.memory], range(made, number), target.span)
        if is_free and _fits(work, entries[made], source, target):
            work.homes[source.memory] = target.memory, target.span.start
            dropped.add(id(entry))
    work.keep(entry for entry in entries if id(entry) not in dropped)


def _fits(work: Work, maker: Entry, source: View, target: View) -> bool:
    memories = work.tape.memories
    if not (maker.into and maker.makes) or maker.makes[0].memory != source.memory:
        return False
    memory = memories[source.memory]
    is_alike = replace(source, memory=target.memory, offset=target.offset) == target
    is_near = memory.device == memories[target.memory].device and not target.span.start % 64
    return source.is_all_of(memory) and is_alike and is_near and source.memory not in work.fresh
