"""Keeping track of how far a `Model` has trained, and going on from there after a load."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._runtime.base import user_line
from ..checkpoint._resume import RunningLoop, take_resume
from ..checkpoint._state import generator_states, set_generator_states, set_loss_scales
from ._batches import PassPlace, Reader
from ._sink import step_in
from ._team import Point
from .callback import RunContext


class Place(NamedTuple):
    """Where training was after its last finished step."""

    epoch: int  # from 1
    step: int  # within that epoch
    batch_num: int | None  # the epoch's length, if it was known
    total: int  # steps, over all the runs that have resumed each other
    updates: int | None  # the optimizer's count
    in_pass: PassPlace | None
    has_ended: bool = False  # whether the epoch's validation is over


class Tracker:
    """One call of `Model.train`. `steps` is the length of an epoch, where a sink size sets it."""

    def __init__(self, run: RunContext, reader: Reader, steps: int | None) -> None:
        self.run, self.reader, self.steps = run, reader, steps
        self.args = run.original_args()
        self.place: Place | None = None

    def _updates(self) -> int | None:
        return getattr(self.args.optimizer, "_step", None)

    def step_ended(self) -> None:
        run, args = self.run, self.args
        run._done += 1
        total = run._earlier + run._done
        self.place = Place(
            args.cur_epoch_num, run._step, args.batch_num, total, None, self.reader.place
        )

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Around the validation. An unbroken run would have none within an epoch, nor its draws."""
        place, rank, net = self.place, self.run._team.rank, step_in(self.args.train_network)
        is_within = self.run.get_stop_requested() and place and place.step != place.batch_num
        states = generator_states(rank, net) if is_within else {}
        yield
        if states:
            set_generator_states(rank, states, net)
        if place and not is_within:
            self.place = place._replace(batch_num=place.step, has_ended=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let the saves within the block record the place."""

        def place() -> dict[str, Any] | None:
            return self.place._replace(updates=self._updates())._asdict() if self.place else None

        loop = self.run._team.rank.caches[RunningLoop]
        before, loop.place = loop.place, place
        try:
            yield
        finally:
            loop.place = before

    def restore(self) -> bool:
        """Take the generators and the loss scale that came with a load, if this run goes on."""
        team, net, optimizer = self.run._team, step_in(self.args.train_network), self.args.optimizer
        resume = take_resume(team.rank, net)
        place = Place(**resume.place) if resume and resume.place else None
        if not self._goes_on_from(place):
            return False
        assert resume and place
        set_generator_states(team.rank, resume.generators, net)
        owners = {} if optimizer is None else {"optimizer": optimizer}
        set_loss_scales(team.rank, owners, resume.loss_scales)
        in_pass = place.in_pass and PassPlace(*place.in_pass)
        self.place, self.run._earlier = place._replace(in_pass=in_pass), place.total
        return True

    def _goes_on_from(self, place: Place | None) -> bool:
        """All ranks come to one answer, although their data sets may differ in length."""
        size, initial = self.args.batch_num, self.args.cur_epoch_num
        own = place and (
            place[:2],
            place.batch_num is None or place.step < place.batch_num,
            place.batch_num is None or size in (None, place.batch_num),
            # From epoch 0 with another optimizer, this is a new run from trained weights.
            initial > 0 or place.updates == self._updates(),
        )
        answers = self.run._team.gather(Point.START, own)
        if place is None or not all(answers):
            return False
        steps, unfinished, same_size, same_run = zip(*answers)
        if len(set(steps)) > 1 or not all(same_run):
            return False
        return self._fits_initial_epoch(place, any(unfinished), all(same_size))

    def _fits_initial_epoch(self, place: Place, is_unfinished: bool, has_same_size: bool) -> bool:
        size, initial = self.args.batch_num, self.args.cur_epoch_num
        saved = (
            f"The checkpoint that Model at {user_line()} resumes is of step {place.step} of "
            f"{place.batch_num} in epoch {place.epoch}"
        )
        if initial == place.epoch and is_unfinished and place.batch_num:
            advice = f"To read on, give initial_epoch={place.epoch - 1}."
            warnings.warn(f"{saved}, and the rest of it is left out. {advice}", stacklevel=2)
        reads_on = initial == place.epoch - 1 and is_unfinished
        if reads_on and not has_same_size:
            warnings.warn(f"{saved}, which now has {size} steps and begins anew.", stacklevel=2)
        return initial == place.epoch or (reads_on and has_same_size)

    def steps_done_in(self, epoch: int) -> int:
        return self.place.step if self.place and self.place.epoch == epoch else 0

    def move_reader(self) -> bool:
        """Bring the reader to the restored place. Returns whether it knows that place."""
        assert self.place
        place, reader = self.place, self.reader
        is_within = place.epoch > self.args.cur_epoch_num
        if place.in_pass is None or (self.steps and not is_within and place.step != self.steps):
            return False
        if is_within or self.steps:
            reader.resume(place.in_pass)
        else:
            reader.seed, reader.epoch = place.in_pass.seed, place.in_pass.epoch + 1
        return True

    def lacks_validation(self, checked: Collection[int]) -> bool:
        """Whether the restored place lies just before a validation."""
        place, epoch = self.place, self.args.cur_epoch_num
        return bool(place and place.epoch == epoch and epoch in checked and not place.has_ended)
