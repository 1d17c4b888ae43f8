"""The search that a shape's winner came from, and which of its timings can be compared."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.values.evidence import may_be_same
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Trial

# Two that were screened, and the final of one.
FEWEST_PASSES = 3
_OURS = t.studies.alias()
_CANDIDATES = (
    sa.select(t.studies.c.id)
    .join(_OURS, _OURS.c.shape_id == t.studies.c.shape_id)
    .where(_OURS.c.id == sa.bindparam("study"), t.studies.c.ok >= FEWEST_PASSES)
    .order_by(t.studies.c.id != _OURS.c.id, t.studies.c.version != _OURS.c.version, t.studies.c.id.desc())
)
# Only `study_id` is compared in SQL. Given the status too, SQLite may walk that index instead.
_TRIALS = (
    sa.select(*t.trials.c["config", "status", "phase", "latency_us"])
    .where(t.trials.c.study_id == sa.bindparam("study"))
    .order_by(t.trials.c.measured_at, t.trials.c.id)
)
_OK, _SCREEN = Status.OK.value, Phase.SCREEN.value


class BriefTrial(NamedTuple):
    """What comparing needs of a trial. A whole one takes several times as long to read."""

    config: Config
    ok: bool
    phase: str
    latency_us: float | None


T = TypeVar("T", Trial, BriefTrial)


def search_behind(connection: sa.Connection, shape: ShapeRow) -> tuple[int, list[BriefTrial]] | None:
    """The id and trials of the winner's own study or, if a validation made that, of one where it passed."""
    if (winner := shape.config) is None:
        return None
    for study_id in connection.scalars(_CANDIDATES, {"study": shape.study_id}).all():
        trials = [
            BriefTrial(rows.config(config), status == _OK, phase, us)
            for config, status, phase, us in connection.execute(_TRIALS, {"study": study_id}).all()
        ]
        passed = (trial.ok for trial in reversed(trials) if may_be_same(trial.config, winner))
        if _is_search(trials) and (study_id == shape.study_id or next(passed, False)):
            return study_id, trials
    return None


def comparable(trials: Sequence[T], withdrawn: Container[Any]) -> list[T]:
    """Of a study's trials, oldest first, one for each configuration: its failure, or else its screening.

    A final is timed in another way, so it stands in only where the study holds no search.
    """
    any_phase = not _is_search(trials)
    timed = {trial.config: trial for trial in trials if trial.ok and (any_phase or trial.phase == _SCREEN)}
    latest = {trial.config: trial for trial in trials}
    return [
        timed[config] if trial.ok else trial
        for config, trial in latest.items()
        if not trial.ok or (config in timed and config not in withdrawn)
    ]


def _is_search(trials: Sequence[T]) -> bool:
    """An export of winners may hold screenings, but never a finalist's."""
    screened = [trial.config for trial in trials if trial.ok and trial.phase == _SCREEN]
    finalists = [trial.config for trial in trials if trial.ok and trial.phase != _SCREEN]
    return len(screened) > 1 and (not finalists or any(config in screened for config in finalists))
