"""Who waits for whom: the ranks' tracks on one clock, with their collectives matched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .tracks import Call, Track

_Route = tuple[int, tuple[int, ...]]  # a channel and its members
_Runs = Mapping[_Route, list[tuple[Call, int, int, int]]]  # as in `Track.collectives`

_TOLERANCE = 100  # microseconds by which two processes of a host may misread the same clock


class Wait(NamedTuple):
    """The part of a collective's time that passed before the last rank needed had started it."""

    rank: int
    late: int
    call: Call
    start: int  # microseconds on the common clock
    end: int


class Timeline(NamedTuple):
    tracks: dict[int, Track]  # each `began` is on the common clock, where the first is 0
    waits: list[Wait]


def _by_route(track: Track) -> _Runs:
    runs = defaultdict(list)
    for number, *times in track.collectives:
        call, (started, start, end) = track.calls[number], (track.began + t for t in times)
        runs[call.channel, tuple(call.members)].append((call, started, start, end))
    return runs


def _fits(ours: _Runs, theirs: _Runs, peer: int, has_same_clock: bool) -> bool:
    """A line may have run more often on one rank, and then the counts pair up different steps."""
    pairs = (
        pair for route in ours.keys() & theirs.keys() for pair in zip(ours[route], theirs[route])
    )
    for (call, _, _, end), (other, started, _, _) in pairs:
        is_early = has_same_clock and peer in call.senders and started > end + _TOLERANCE
        if is_early or call.kind != other.kind:
            return False
    return True


def _meetings(runs: Mapping[int, _Runs]) -> Iterator[tuple[Wait, dict[int, int]]]:
    """Each rank's whole wait in each collective, and when the ranks that it needs came."""
    for rank, routes in runs.items():
        for route, own in routes.items():
            theirs = {peer: runs[peer].get(route, []) for peer in runs if peer != rank}
            for i, (call, _, start, end) in enumerate(own):
                needed = call.senders or call.members  # A sender may wait for its receiver.
                starts = {p: theirs[p][i][1] for p in needed if i < len(theirs.get(p, ()))}
                if starts:
                    yield Wait(rank, rank, call, start, end), starts


def _clock_shifts(
    hosts: Mapping[int, str], meetings: list[tuple[Wait, dict[int, int]]]
) -> dict[int, int]:
    """For each rank, the least delay of its host's clock with which no data arrives too early."""
    leads: dict[tuple[str, str], int] = {}
    for wait, starts in meetings:
        for peer, started in starts.items() if wait.call.senders else ():
            if (pair := (hosts[peer], hosts[wait.rank]))[0] != pair[1]:
                leads[pair] = max(leads.get(pair, started - wait.end), started - wait.end)
    shifts = dict.fromkeys(hosts.values(), 0)
    for _ in range(len(shifts)):
        for (sender, receiver), lead in leads.items():
            shifts[receiver] = max(shifts[receiver], shifts[sender] + lead)
    return {rank: shifts[host] for rank, host in hosts.items()}


def timeline_of(tracks: Mapping[int, Track], own: int) -> Timeline:
    runs = {rank: _by_route(track) for rank, track in tracks.items()}
    for peer in [peer for peer in runs if peer != own]:
        is_near = tracks[own].host == tracks[peer].host
        if not all(_fits(runs[a], runs[b], b, is_near) for a, b in ((own, peer), (peer, own))):
            del runs[peer]
    meetings = list(_meetings(runs))
    shifts = _clock_shifts({rank: tracks[rank].host for rank in runs}, meetings)
    first = min(tracks[rank].began + shift for rank, shift in shifts.items())
    shifts = {rank: shift - first for rank, shift in shifts.items()}
    waits = []
    for (rank, _, call, start, end), starts in meetings:
        came, late = max((started + shifts[peer], peer) for peer, started in starts.items())
        if came > start + shifts[rank]:
            waits.append(
                Wait(rank, late, call, start + shifts[rank], min(end + shifts[rank], came))
            )
    shifted = {r: tracks[r]._replace(began=tracks[r].began + shift) for r, shift in shifts.items()}
    return Timeline(shifted, waits)
