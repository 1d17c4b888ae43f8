"""With no reference, configurations vote on each tensor that a launch changes.

Every configuration is launched twice: once to nominate, by Boyer and Moore's majority vote, and once to be
compared with the nominee. That keeps one result in memory, however many configurations there are.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from tiletune.autotune.dropin.difference import Difference, difference, tolerance
from tiletune.autotune.dropin.snapshot import Snapshot, Watched
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Check


@dataclass(frozen=True)
class Judgement:
    """One that is not `wrong` and yet may not win has another layout than the majority's."""

    check: Check
    error: float | None = None
    detail: str = ""
    wrong: bool = False
    may_win: bool = True


@dataclass
class _Poll:
    nominee: torch.Tensor
    lead: int
    allowed: float = 0.0
    votes: dict[Config, Difference] = field(default_factory=dict)

    def ayes(self, voters: Collection[Config]) -> int:
        return sum(self.votes[config].error <= self.allowed for config in voters)


class Ballot:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._polls: dict[Watched, _Poll] = {}
        self._nominations = 0

    def nominate(self, kernel: Any) -> None:
        """Takes the tensors as a launch has just left them."""
        self._snapshot.find_outputs()
        for tensor in self._snapshot.outputs:
            # Those that came before left a new output as it was, which is a vote too.
            poll = self._polls.setdefault(tensor, _Poll(tensor.before, self._nominations))
            poll.allowed = max(poll.allowed, tolerance(tensor, self._snapshot.tensors, kernel))
            if poll.lead == 0:
                poll.nominee, poll.lead = tensor.copy(), 1
            else:
                poll.lead += 1 if self._compare(tensor, poll).error <= poll.allowed else -1
        self._nominations += 1

    def vote(self, config: Config) -> None:
        for tensor, poll in self._polls.items():
            poll.votes[config] = self._compare(tensor, poll)

    @staticmethod
    def _compare(tensor: Watched, poll: _Poll) -> Difference:
        return difference(tensor, tensor.now(), poll.nominee, poll.allowed)

    def count(self, voters: Collection[Config]) -> dict[Config, Judgement]:
        decided = {t: poll for t, poll in self._polls.items() if poll.ayes(voters) > max(len(voters) / 2, 1)}
        doubt = self._doubt(decided, voters)
        judgements = {config: _judge(config, decided, voters, doubt) for config in voters}
        if any(judgement.may_win for judgement in judgements.values()):
            return judgements
        return dict.fromkeys(voters, Judgement("unchecked", detail="no majority agrees on every output"))

    def _doubt(self, decided: Collection[Watched], voters: Collection[Config]) -> str:
        """Why the vote does not vouch for all of a result, if it does not."""
        for tensor, poll in self._polls.items():
            if any(poll.votes[config].other_layout for config in voters):
                return f"the knobs change the layout of {tensor.name}"
            if tensor not in decided:
                return f"no majority agrees on {tensor.name}"
        return "" if self._polls else "no launch changed a tensor among the arguments"


def _judge(
    config: Config, decided: dict[Watched, _Poll], voters: Collection[Config], doubt: str
) -> Judgement:
    for tensor, poll in decided.items():
        vote = poll.votes[config]
        if vote.error > poll.allowed and not vote.other_layout:
            detail = (
                f"{tensor.name} differs from the result of {poll.ayes(voters)} of {len(voters)} "
                f"configurations by a relative RMS of {vote.error:.2g}; {poll.allowed:.2g} is allowed"
            )
            error = vote.error if math.isfinite(vote.error) else None
            return Judgement("majority", error, detail, wrong=True, may_win=False)
    votes = [poll.votes[config] for poll in decided.values()]
    if doubt:
        return Judgement("unchecked", detail=doubt, may_win=not any(vote.other_layout for vote in votes))
    return Judgement("majority", max(vote.error for vote in votes))
