"""With no reference, configurations vote on each tensor that a launch writes.

Boyer and Moore's majority vote finds the nominee, which keeps one result in memory however many
configurations there are. Those that were compared with an earlier nominee are launched again.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from tiletune.autotune.dropin.difference import Difference, count_written, difference, is_blank
from tiletune.autotune.dropin.saved_tensors import SavedTensor
from tiletune.autotune.dropin.undoable_launches import TensorResult
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Check


@dataclass(frozen=True)
class ConfigVerdict:
    """One that is not `wrong` and yet may not win writes another layout, or other elements, than most."""

    check: Check
    error: float | None = None
    detail: str = ""
    wrong: bool = False
    may_win: bool = True


@dataclass(frozen=True)
class VoteOutcome:
    """`largest_gap` is the furthest that a dissenter was from a nominee. A blank vote shows nothing."""

    verdicts: dict[Config, ConfigVerdict]
    is_unanimous: bool
    is_blank: bool
    largest_gap: float


@dataclass
class _TensorPoll:
    nominee: TensorResult
    lead: int
    votes: dict[Config, Difference] = field(default_factory=dict)
    elements_written: dict[Config, int] = field(default_factory=dict)

    def ayes(self, voters: Collection[Config]) -> list[Config]:
        return [config for config in voters if not self.votes[config].fault]

    def is_decided(self, voters: Collection[Config]) -> bool:
        return len(self.ayes(voters)) > max(len(voters) / 2, 1)

    def is_about_layout(self, voters: Collection[Config]) -> bool:
        dissent = [self.votes[config] for config in voters if self.votes[config].fault]
        layouts = [vote.other_layout for vote in dissent]
        return any(layouts) and (self.is_decided(voters) or all(layouts))

    def eligible(self, voters: Collection[Config]) -> list[Config]:
        """Those that write as many elements as the majority, or with no such majority the most."""
        is_decided = self.is_decided(voters)
        if not is_decided and self.is_about_layout(voters):
            return list(voters)
        running = self.ayes(voters) if is_decided else voters
        counts = Counter(self.elements_written[c] for c in running if c in self.elements_written)
        usual = max(counts, key=lambda count: (counts[count] > len(voters) / 2, count), default=0)
        return [config for config in running if self.elements_written.get(config, usual) == usual]


class MajorityVote:
    def __init__(self, allowed: float) -> None:
        self._allowed = allowed
        self._polls: dict[SavedTensor, _TensorPoll] = {}
        self._nominations = 0

    def nominate(self, config: Config, results: Mapping[SavedTensor, TensorResult]) -> None:
        for tensor, result in results.items():
            is_untouched = result.bits is tensor.before and result.rewritten is None
            if is_untouched and tensor not in self._polls:
                continue
            # Those that came before left a new output as it was, which is a vote too.
            poll = self._polls.setdefault(tensor, _TensorPoll(TensorResult(tensor.before), self._nominations))
            if poll.lead == 0:
                poll.nominee, poll.votes = result, {}
            poll.lead += -1 if self._vote(tensor, config, result).fault else 1
        self._nominations += 1

    def has_voted(self, config: Config) -> bool:
        """Whether it has been compared with each tensor's last nominee."""
        return all(config in poll.votes for poll in self._polls.values())

    def vote(self, config: Config, results: Mapping[SavedTensor, TensorResult]) -> None:
        for tensor in self._polls:
            self._vote(tensor, config, results[tensor])

    def _vote(self, tensor: SavedTensor, config: Config, result: TensorResult) -> Difference:
        poll = self._polls[tensor]
        poll.votes[config] = difference(tensor, result, poll.nominee, self._allowed)
        if result.exact:
            poll.elements_written[config] = count_written(tensor, result)
        return poll.votes[config]

    def count(self, voters: Collection[Config]) -> VoteOutcome:
        polls = self._polls
        eligible = set(voters).intersection(*(poll.eligible(voters) for poll in polls.values()))
        gaps = [poll.votes[c].gap for poll in polls.values() for c in voters if poll.votes[c].fault]
        shows_nothing = not gaps and all(is_blank(tensor, poll.nominee) for tensor, poll in polls.items())
        doubt = self._doubt(voters)
        if doubt is None and shows_nothing:
            doubt = ConfigVerdict("unchecked", detail="every launch wrote only zeros or NaNs")
        verdicts = {config: self._judge(config, voters, doubt, config in eligible) for config in voters}
        if not eligible:
            sound = [config for config in voters if not verdicts[config].wrong] or voters
            verdicts |= dict.fromkeys(sound, self._dispute("every output", voters))
        return VoteOutcome(
            verdicts,
            is_unanimous=not gaps and len(eligible) == len(voters),
            is_blank=shows_nothing,
            largest_gap=max(gaps, default=0.0),
        )

    def _doubt(self, voters: Collection[Config]) -> ConfigVerdict | None:
        """Why the vote does not vouch for all of a result, if it does not."""
        if len(voters) == 1:
            return ConfigVerdict("unchecked", detail="no other configuration runs")
        layouts = [tensor for tensor, poll in self._polls.items() if poll.is_about_layout(voters)]
        for tensor, poll in self._polls.items():
            if tensor not in layouts and not poll.is_decided(voters):
                return self._dispute(tensor.name, voters)
        if layouts:
            return ConfigVerdict("unchecked", detail=f"the knobs change the layout of {layouts[0].name}")
        if not self._polls:
            return ConfigVerdict("unchecked", detail="no launch wrote to a tensor among the arguments")
        return None

    def _dispute(self, subject: str, voters: Collection[Config]) -> ConfigVerdict:
        """Its error is how far apart the results lie, up to 1. No other unchecked trial has an error."""
        errors = [poll.votes[config].error for poll in self._polls.values() for config in voters]
        apart = max((error if error < 1 else 1.0 for error in errors), default=1.0)
        return ConfigVerdict("unchecked", apart, f"no majority agrees on {subject}")

    def _judge(
        self, config: Config, voters: Collection[Config], doubt: ConfigVerdict | None, may_win: bool
    ) -> ConfigVerdict:
        for tensor, poll in self._polls.items():
            vote = poll.votes[config]
            if vote.fault and not vote.other_layout and poll.is_decided(voters):
                detail = (
                    f"{tensor.name} differs from the result of {len(poll.ayes(voters))} of {len(voters)} "
                    f"configurations {vote.fault}"
                )
                error = vote.error if math.isfinite(vote.error) else None
                return ConfigVerdict("majority", error, detail, wrong=True, may_win=False)
        if doubt:
            return replace(doubt, may_win=may_win)
        if not may_win:
            return ConfigVerdict("unchecked", detail="it writes other elements than the rest", may_win=False)
        return ConfigVerdict("majority", max(poll.votes[config].error for poll in self._polls.values()))
