"""What a rank has posted to whom, so that ranks that wait can tell a slow peer from a stray one."""

from collections import deque
from typing import NamedTuple

# The transport's kind and the channel, then a sender and a receiver, or the members of a group.
# All ranks of a route post its messages in one order.
Route = tuple[int, ...]
GLOO, MEMORY, NCCL = range(3)

_KEPT = 128


class LedgerEntry(NamedTuple):
    route: Route
    number: int  # how many messages the route has carried, with this one
    digest: int  # of their stamps


class Ledger:
    """The program's thread writes it, and the watchdog reads it."""

    def __init__(self) -> None:
        self.routes: dict[Route, deque[tuple[int, int]]] = {}

    def post(self, route: Route, stamp: int) -> int:
        """Note a message, and return its number."""
        recent = self.routes.get(route) or self.routes.setdefault(route, deque([(0, 0)], _KEPT))
        number, digest = recent[-1]
        recent.append((number + 1, (digest * 31 + stamp) % (2**61 - 1)))
        return number + 1

    def latest(self, route: Route) -> LedgerEntry:
        return LedgerEntry(route, *self.routes.get(route, [(0, 0)])[-1])

    def of_groups(self) -> list[LedgerEntry]:
        return [self.latest(route) for route in list(self.routes) if route[0] == NCCL]

    def contradicts(self, theirs: LedgerEntry) -> bool:
        """Whether this rank has come as far on a route as a peer, but by other messages."""
        digests = dict(list(self.routes.get(theirs.route, ())))
        return digests.get(theirs.number, theirs.digest) != theirs.digest
