"""Finding ranks that are out of step, long before the time limit and with no cost to a message.

A rank that has waited for a second sends a probe to the peers that it waits for. If a peer has
posted other messages on their route, the two have gone apart. If it has not come so far and is
waiting too, it passes the probe on; a probe that returns to its origin has found a deadlock
(Chandy, Misra and Haas's edge chasing). A peer that is only slow drops the probe.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .ledger import Ledger, LedgerEntry, Route

Awaited = Sequence[tuple[Route, int]]  # messages, by their numbers

_FIRST, _RAREST = 0.5, 30.0  # seconds between the probes of one wait, which double


class Probe(NamedTuple):
    origin: int
    sent: float  # by the origin's clock
    awaited: int  # the number of a message on the route of `latest`, or 0
    latest: LedgerEntry


Outgoing = Iterator[tuple[int, Probe]]


class Prober:
    """Decides which probes a rank sends. It runs on the watchdog's thread, which carries them."""

    def __init__(self, rank: int, ledger: Ledger) -> None:
        self.rank, self.ledger = rank, ledger
        self.awaited: Awaited = ()
        self.since = self.due = 0.0
        self.passed_on: dict[int, float] = {}  # each origin's latest probe
        self.compared: set[LedgerEntry] = set()
        self.next_comparison = 0.0

    def start(self, awaited: Awaited, now: float) -> Outgoing:
        """The probes that are due, given what the program is waiting for."""
        if awaited is not self.awaited:
            self.awaited, self.since, self.due = awaited, now, now + _FIRST
        if now >= self.due:
            self.due = now + min(now - self.since, _RAREST)
            yield from self._probes(self.rank, now)
        if now >= self.next_comparison:
            self.next_comparison = now + _FIRST
            yield from self._comparisons(now)

    def _comparisons(self, now: float) -> Outgoing:
        """NCCL mixes any two messages and waits for none, so neighbours compare as they go."""
        before, self.compared = self.compared, set(self.ledger.of_groups())
        for entry in self.compared - before:
            group = entry.route[2:]
            own = group.index(self.rank)
            for peer in {group[own - 1], group[(own + 1) % len(group)]}:
                yield peer, Probe(self.rank, now, 0, entry)

    def _probes(self, origin: int, sent: float) -> Outgoing:
        for route, number in self.awaited:
            probe = Probe(origin, sent, number, self.ledger.latest(route))
            yield from ((peer, probe) for peer in route[2:] if peer != self.rank)

    def _holds_up(self, probe: Probe, now: float) -> bool:
        """Whether the sender waits for a message that this rank cannot post while it waits."""
        is_stuck = bool(self.awaited) and now - self.since >= _FIRST
        return is_stuck and self.ledger.latest(probe.latest.route).number < probe.awaited

    def proves_drift(self, probe: Probe, now: float) -> bool:
        returned = probe.origin == self.rank and probe.sent >= self.since
        return self.ledger.contradicts(probe.latest) or (returned and self._holds_up(probe, now))

    def pass_on(self, probe: Probe, now: float) -> Outgoing:
        is_new = probe.origin != self.rank and self.passed_on.get(probe.origin) != probe.sent
        if is_new and self._holds_up(probe, now):
            self.passed_on[probe.origin] = probe.sent
            yield from self._probes(probe.origin, probe.sent)
