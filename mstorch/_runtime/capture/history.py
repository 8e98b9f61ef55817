"""What a rank remembers of a captured function, and when it records, replays or gives up."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import ref

from ..base import user_level, user_line
from ..state import BoundedCache, local
from .arguments import Arguments
from .comparison import difference
from .pool import Pool
from .recording import Recording, Situation
from .replay import Replay
from .tape import Refusal

CACHE_BYTES = 2**28  # of all tapes of a rank, besides the one that was used last
_MOST_REPLAYS, _MOST_CANDIDATES = 8, 4  # for one key
_STRIKES = 2  # The first recording may still see the engine prepare something.
_MOST_REFUSED_KEYS = 4
_TRIES = 8  # recordings in a row that lead to no replay


@dataclass(eq=False)
class Case:
    """The calls with one key."""

    replays: list[Replay] = field(default_factory=list)  # the latest to be used comes first
    candidates: list[Recording] = field(default_factory=list)  # each waits for a second one
    refused: Situation | None = None  # in which recording is of no use
    changes_arguments: bool = False
    strikes: int = 0
    tries: int = 0
    pause: int = 0  # calls before it is recorded again, after the cache has dropped it
    drops: int = 0
    obstacle: Refusal | None = None  # what has last kept a tape from being used

    @property
    def size(self) -> int:
        tapes = sum(r.size for r in self.replays) + sum(r.size for r in self.candidates)
        return tapes + (self.refused.guards.size if self.refused else 0)

    def holds(self, situation: Situation, arguments: Arguments) -> bool:
        if (changed := situation.change(arguments)) is not None:
            reason = f"depends on {changed}, which changes between calls; change a tensor in place"
            self.obstacle = Refusal(reason, user_line())
        return changed is None

    def drop_stale(self) -> None:
        """A tape for weights that have moved would keep their old memory."""
        for tapes in (self.replays, self.candidates):
            for i in reversed(range(len(tapes))):
                if moved := tapes[i].situation.guards.moved_tensor():
                    reason = (
                        f"uses {moved}, which gets new memory between calls; change it in place"
                    )
                    self.obstacle = Refusal(reason, user_line())
                    del tapes[i]

    def is_worth_recording(self, arguments: Arguments) -> bool:
        self.pause = max(self.pause - 1, 0)
        if self.pause or self.changes_arguments or self.tries >= _TRIES:
            return False
        return self.refused is None or self.refused.change(arguments) is not None


class Shelf:
    """A rank's tapes. Their functions own them, and this keeps them within their bytes."""

    def __init__(self) -> None:
        self.cases: OrderedDict[int, tuple[ref[Case], int]] = OrderedDict()  # the oldest first
        self.pool_ref: ref[Pool] | None = None  # It goes with the last replay.

    @property
    def pool(self) -> Pool:
        pool = (self.pool_ref and self.pool_ref()) or Pool(local.rank.device)
        self.pool_ref = ref(pool)
        return pool

    def release_pool(self) -> None:
        if pool := self.pool_ref and self.pool_ref():
            with pool.lock:
                pool.release()

    @property
    def size(self) -> int:
        return sum(size for case, size in self.cases.values() if case())

    def touch(self, case: Case) -> None:
        self.cases.move_to_end(id(case))

    def put(self, case: Case) -> None:
        self.cases = OrderedDict((key, kept) for key, kept in self.cases.items() if kept[0]())
        self.cases[id(case)] = ref(case), case.size
        self.touch(case)
        total = self.size
        while total > CACHE_BYTES and len(self.cases) > 1:
            kept, size = self.cases.popitem(last=False)[1]
            total -= size
            if oldest := kept():  # A cycle of more shapes than fit must not record all the time.
                oldest.replays, oldest.candidates, oldest.drops = [], [], oldest.drops + 1
                oldest.pause, oldest.tries, oldest.refused = 4**oldest.drops, 0, None


class History:
    def __init__(self, name: str, shelf: Shelf) -> None:
        self.name, self.shelf = name, shelf
        self.cases: BoundedCache[object, Case] = BoundedCache()
        self.calls = 0
        self.misses = 0  # calls in a row that were not even recorded
        self.refused_keys = 0  # since the last replay
        self.last_parts: dict[object, object] = {}  # of the last new key
        self.keeps_activations = self.is_differentiated = False
        self.refusal = ""  # the first

    def is_worth_recording(self, case: Case, arguments: Arguments) -> bool:
        """What has kept several keys from being captured is likely to keep the next."""
        is_hopeless = self.refused_keys >= _MOST_REFUSED_KEYS and not (case.tries or case.replays)
        return not is_hopeless and case.is_worth_recording(arguments)

    def note_backward(self, _: object = None) -> None:
        self.is_differentiated = True

    def warn(self, refusal: Refusal) -> None:
        if not self.refusal:
            self.refusal = f"{self.name} is not captured, and runs eagerly: {refusal}."
            warnings.warn(self.refusal, stacklevel=user_level())

    def conclude(self, case: Case, recording: Recording, rivals: list[Recording]) -> None:
        """`rivals` are the earlier recordings of the same situation. Dispatch must be off."""
        recording.end()
        case.tries, self.misses = case.tries + 1, 0
        refusal = None if recording.watcher.saw_first_call else recording.refusal
        if not (refusal or recording.watcher.saw_first_call):
            try:
                refusal = self._compare(case, recording, rivals)
            except Refusal as found:
                refusal = found.with_traceback(None)
        case.strikes += refusal is not None
        if refusal and case.strikes >= _STRIKES:
            self.refused_keys += case.refused is None
            case.refused, case.candidates = recording.situation, []
            self.warn(refusal)
        elif case.tries >= _TRIES:
            case.candidates = []
            self.warn(case.obstacle or Refusal("changes its model in each call", recording.line))
        self.shelf.put(case)

    def _compare(self, case: Case, recording: Recording, rivals: list[Recording]) -> Refusal | None:
        refusal = None
        for rival in rivals:
            found = difference(rival.tape, recording.tape, recording.line)
            if found and found.is_checked:
                case.obstacle = found.refusal
                continue
            case.candidates = [other for other in case.candidates if other is not rival]
            if _ids(rival) != _ids(recording):
                continue
            if not found:
                replay = Replay(rival, recording, self.shelf.pool)
                case.replays = [replay, *case.replays[: _MOST_REPLAYS - 1]]
                return None
            refusal = found.refusal
        case.candidates = [recording, *case.candidates[: _MOST_CANDIDATES - 1]]
        return refusal


def _ids(recording: Recording) -> object:
    return [*map(id, recording.leaves or ())], recording.seeds, recording.tracked
