"""State that a resumed job needs, and that no net or optimizer holds.

The job builds its operators and data sets anew. Each is matched with a saved one by its label,
and among equal labels by the order in which they were made.
"""

import gc
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import count
from weakref import WeakValueDictionary

from .rank import Rank, current

State = Sequence[float]


class Resumable(ABC):
    """It takes part for as long as its owner keeps it alive."""

    # With fewer objects than were saved, the first saved ones are taken for those of an earlier
    # run in the process that saved. With this flag, the last ones are taken to be made later.
    may_come_late = False

    def __init__(self, label: str) -> None:
        self.label, self.mesh = label, current().mesh
        _alive[next(_numbers)] = self

    @abstractmethod
    def get(self) -> State: ...

    @abstractmethod
    def set(self, state: State) -> None: ...

    def catch_up(self) -> None:
        """Take the state that a load has left for it, if it was made after that load."""
        rank = current()
        if left := rank.caches[_Unclaimed].get(self.label):
            alike = _by_label(rank, type(self))[self.label]
            if self in alike and (state := left.pop(alike.index(self), None)) is not None:
                self.set(state)


_alive, _numbers = WeakValueDictionary[int, Resumable](), count()
_survivors = set[int]()  # of the last collection of garbage


class _Unclaimed(dict[str, dict[int, State]]):
    """Loaded states whose objects do not exist yet: by label, and by place within a label."""


def _by_label(
    rank: Rank, kind: type[Resumable], last: Container[Resumable] = (), most: int = 1
) -> defaultdict[str, list[Resumable]]:
    """Garbage must not take the place of a live object, if a label has more than `most`.

    Simulated ranks have their own objects, and may share those that were made outside them.
    """
    numbers = defaultdict[str, list[int]](list)
    for number, label in [
        (number, item.label)
        for number, item in _alive.items()
        if isinstance(item, kind) and (item.mesh is rank.mesh or item.mesh.is_process)
    ]:
        numbers[label].append(number)
    if any(len(alike) > most and not _survivors.issuperset(alike) for alike in numbers.values()):
        gc.collect()
        _survivors.clear()
        _survivors.update(_alive)
    found = defaultdict[str, list[Resumable]](list)
    for label, alike in numbers.items():
        found[label] = sorted(filter(None, map(_alive.get, alike)), key=lambda x: x in last)
    return found


def states_of(
    rank: Rank, kind: type[Resumable], in_net: Container[Resumable] = ()
) -> dict[str, list[State]]:
    """Those `in_net` come last, where they match whatever else the process holds."""
    return {
        label: [x.get() for x in alike] for label, alike in _by_label(rank, kind, in_net).items()
    }


def restore_states(
    rank: Rank,
    kind: type[Resumable],
    saved: Mapping[str, Sequence[State]],
    in_net: Container[Resumable] = (),
) -> None:
    found = _by_label(rank, kind, in_net, 0) if saved else {}
    for label, states in saved.items():
        alike, left = found.get(label, []), {}
        if len(alike) < len(states) and (kind.may_come_late or not alike):
            left = dict(list(enumerate(states))[len(alike) :])
            states = states[: len(alike)]
        for item, state in zip(reversed(alike), reversed(states)):
            item.set(state)
        rank.caches[_Unclaimed][label] = left
