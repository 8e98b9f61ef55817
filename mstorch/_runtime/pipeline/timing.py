"""When a stage starts to receive, and when it waits for its sends.

On a GPU, a receive is a kernel that spins until its send comes, and loading any other kernel may
wait for it. So neither happens while the other end still needs work from this stage. The schedule's
timeline tells: an action never needs one that ends after its own start.
"""

from collections import defaultdict
from collections.abc import Iterable

from ..base import no_dispatch
from .messages import EdgeMessage, Mailbox
from .schedules import BACKWARD, FORWARD, Action, Schedule


class Timing:
    """If the stages `may_ask`, a part's forward on each also needs that part's on all others."""

    def __init__(self, schedule: Schedule, mailbox: Mailbox, may_ask: bool) -> None:
        self.times, self.mailbox, self.may_ask = schedule.times, mailbox, may_ask
        self.arriving: dict[Action, list[EdgeMessage]] = defaultdict(list)  # by their readers
        self.walked = 0  # the latest part that has had its forward here

    def expect(self, messages: Iterable[EdgeMessage]) -> None:
        """Call this in the order in which each stage sends."""
        for message in (m for m in messages if self.mailbox.stages.holds(m.ends[1])):
            self.mailbox.expect(message)
            self.arriving[message.reader].append(message)

    def before(self, action: Action, following: Action | None) -> None:
        """What the following action reads may travel during this one."""
        with no_dispatch():
            for message in self.arriving[following] if following else ():
                if self.times[message.writer][0] < self.times[action][1]:
                    self.mailbox.post(message)

    def after(self, action: Action) -> None:
        self.walked = action.part if action.kind == FORWARD else self.walked

        def is_read(message: EdgeMessage) -> bool:
            has_to_ask = self.may_ask and message.kind == BACKWARD
            known = Action(FORWARD, message.reader.chunk, self.walked) if has_to_ask else action
            return self.times[message.reader][1] <= self.times[known][0]

        self.mailbox.release(is_read)
