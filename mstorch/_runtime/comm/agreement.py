"""The check that ranks are about to do the same thing, so that all fail together and none hangs."""

from collections.abc import Sequence

from ..base import StrategyError, user_line
from .transport import Group, T, Transport


def agree(transport: Transport, claim: str, value: T, group: Group | None = None) -> list[T]:
    """The members' values, once all are known to make this claim, such as "runs MatMul"."""
    ranks = group or transport.everyone
    answers = transport.all_gather_object((claim, user_line(), value), ranks)
    for peer, (other, line, _) in zip(ranks, answers):
        if other != answers[0][0]:
            raise _disagreement(
                f"Rank {ranks[0]} at {answers[0][1]} {answers[0][0]}, "
                f"but rank {peer} at {line} {other}."
            )
    return [answer[2] for answer in answers]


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
    advice = "Give every rank the same strategies, shapes and control flow."
    return StrategyError(f"The ranks disagree. {detail}\n{advice}")
