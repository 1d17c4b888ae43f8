"""Judging a latency against the one that a winner had when it was tuned."""

from collections.abc import Sequence

from tiletune.autotune.values.evidence import qualifies
from tiletune.autotune.values.records import Phase, Study, Trial, Verdict, Winner

# Between the few percent by which a timing repeats and the 15% that must be caught.
THRESHOLD = 1.07


def tuned_figure(winner: Winner, history: Sequence[tuple[Study, Trial]]) -> Trial:
    """The last final, not the last validation: else a kernel could slow down a little at a time, unseen.

    The winner's own version comes first, so that tuning a branch does not move the mark.
    """
    passed = [
        (study.version == winner.study.version, trial)
        for study, trial in history
        if qualifies(trial)
        and trial.config == winner.trial.config
        and trial.measured_at <= winner.trial.measured_at
    ]
    if finals := [pair for pair in passed if pair[1].phase is Phase.FINAL]:
        return max(finals, key=lambda pair: (pair[0], pair[1].measured_at))[1]
    return passed[0][1] if passed else winner.trial


def change(before: Trial, after: Trial) -> float:
    """Latency now over latency then, less what the yardstick shows to be the card's own state.

    The yardstick can only excuse a change, never make one: the clocks move it and the kernel unequally.
    """
    ratio = (after.latency_us or 1.0) / (before.latency_us or 1.0)
    if not before.yardstick_us or not after.yardstick_us:
        return ratio
    corrected = ratio * before.yardstick_us / after.yardstick_us
    return sorted((1.0, ratio, corrected))[1]


def verdict_for(ratio: float) -> Verdict:
    return Verdict.SLOWER if ratio > THRESHOLD else Verdict.FASTER if ratio < 1 / THRESHOLD else Verdict.SAME
