"""The check that ranks are about to do the same thing, so that all fail together and none hangs."""

from collections.abc import Sequence

from ..base import StrategyError, user_line
from .hang_report import SAME_STEPS
from .transport import Group, T, Transport


def agree(transport: Transport, claim: str, value: T, group: Group | None = None) -> list[T]:
    """The members' values, once all are known to make this claim, such as "runs MatMul"."""
    return transport.all_gather_object(value, group, claim)


def other_claims(group: Group, claims: Sequence[str], lines: Sequence[str]) -> StrategyError:
    odd = next(i for i, claim in enumerate(claims) if claim != claims[0])
    return _disagreement(
        f"Rank {group[0]} at {lines[0]} {claims[0]}, "
        f"but rank {group[odd]} at {lines[odd]} {claims[odd]}."
    )


def check_places(what: str, group: Group, places: Sequence[int]) -> None:
    for peer, place in zip(group, places):
        if place != places[0]:
            raise _disagreement(
                f"At {user_line()}, ranks {group[0]} and {peer} both start {what}, but for "
                "tensors that come from different inputs, parameters or operators."
            )


def check_messages(what: str, group: Group, members: Sequence[Sequence[Sequence[str]]]) -> None:
    """Each member has described what it sends to each of the others, and what it expects."""
    for i, (sends, _) in enumerate(members):
        for j, sent in enumerate(sends):
            if sent != (expected := members[j][1][i]):
                raise _disagreement(
                    f"At {user_line()}, in {what}, rank {group[i]} sends {sent} to rank "
                    f"{group[j]}, which expects {expected}."
                )


def _disagreement(detail: str) -> StrategyError:
    advice = "Give every rank the same strategies and shapes."
    return StrategyError(f"The ranks disagree. {detail}\n{advice} {SAME_STEPS}")
