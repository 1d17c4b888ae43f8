"""The search that a shape's winner came from, and which of its timings can be compared."""

from collections.abc import Container, Sequence
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import tables as t
from tiletune.autotune.store import trials as stored_trials
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.values.evidence import may_be_same, qualifies
from tiletune.autotune.values.records import Phase, Trial

# Two that were screened, and the final of one.
FEWEST_PASSES = 3
_OURS = t.studies.alias()
_CANDIDATES = (
    sa.select(t.studies.c.id)
    .join(_OURS, _OURS.c.shape_id == t.studies.c.shape_id)
    .where(_OURS.c.id == sa.bindparam("study"), t.studies.c.ok >= FEWEST_PASSES)
    .order_by(t.studies.c.id != _OURS.c.id, t.studies.c.version != _OURS.c.version, t.studies.c.id.desc())
)


def search_behind(connection: sa.Connection, shape: ShapeRow) -> tuple[int, list[Trial]] | None:
    """The id and trials of the winner's own study or, if a validation made that, of one where it passed."""
    if (winner := shape.config) is None:
        return None
    for study_id in connection.scalars(_CANDIDATES, {"study": shape.study_id}).all():
        trials = stored_trials.of_study(connection, study_id)
        its_own = [trial for trial in trials if may_be_same(trial.config, winner)]
        if _is_search(trials) and (study_id == shape.study_id or (its_own and its_own[-1].ok)):
            return study_id, trials
    return None


def comparable(trials: Sequence[Trial], withdrawn: Container[Any]) -> list[Trial]:
    """Of a study's trials, oldest first, one for each configuration: its failure, or else its screening.

    A final is timed in another way, so it stands in only where the study holds no search.
    """
    is_search = _is_search(trials)
    timed = {trial.config: trial for trial in trials if trial.ok and not (is_search and qualifies(trial))}
    latest = {trial.config: trial for trial in trials}
    return [
        timed[config] if trial.ok else trial
        for config, trial in latest.items()
        if not trial.ok or (config in timed and config not in withdrawn)
    ]


def _is_search(trials: Sequence[Trial]) -> bool:
    """An export of winners may hold screenings, but never a finalist's."""
    screened = {trial.config for trial in trials if trial.ok and trial.phase is Phase.SCREEN}
    finalists = {trial.config for trial in trials if qualifies(trial)}
    return len(screened) > 1 and (not finalists or not finalists.isdisjoint(screened))
