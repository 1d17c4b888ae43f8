"""Judging a latency against the one that a winner had when it was tuned."""

from collections.abc import Sequence

from tiletune.autotune.values.records import Phase, Trial, Verdict, Winner

# Between the few percent by which a timing repeats and the 15% that must be caught.
THRESHOLD = 1.07


def tuned_figure(winner: Winner, history: Sequence[Trial]) -> Trial:
    """The last final, not the last validation: else a kernel could slow down a little at a time, unseen."""
    passed = [t for t in history if t.ok and t.config == winner.trial.config and t.phase is not Phase.SCREEN]
    finals = [trial for trial in passed if trial.phase is Phase.FINAL]
    return finals[-1] if finals else passed[0] if passed else winner.trial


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
