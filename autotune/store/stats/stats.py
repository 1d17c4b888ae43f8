"""The figures that the dashboard asks a store for."""

from collections.abc import Sequence

from tiletune.autotune.store import trials
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.stats.failures import Failures, failures
from tiletune.autotune.store.stats.history import ShapeHistory, history, why_unchecked
from tiletune.autotune.store.stats.knobs import KnobEffects, knob_effects
from tiletune.autotune.store.stats.runs import RunShape, judged, tuned
from tiletune.autotune.store.stats.searches import search_behind
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.store.stats.summaries import ShapeSummaries
from tiletune.autotune.values.records import Trial
from tiletune.autotune.values.runs import Run


class Stats:
    def __init__(self, database: Database) -> None:
        self._database = database

    def summaries(self) -> ShapeSummaries:
        """Its first use reads every shape, so keep what it gives."""
        return ShapeSummaries(self._database)

    def failures(self, kernel: str | None = None, device: str | None = None) -> Failures:
        with self._database.reading() as connection:
            return failures(connection, kernel, device)

    def history(self, shape_key: str) -> ShapeHistory | None:
        with self._database.reading() as connection:
            return history(connection, shape_key)

    def why_unchecked(self, shape: ShapeRow) -> str:
        with self._database.reading() as connection:
            return why_unchecked(connection, shape.shape_key)

    def knob_effects(self, shapes: Sequence[ShapeRow]) -> KnobEffects:
        with self._database.reading() as connection:
            return knob_effects(connection, shapes)

    def run_so_far(self, run: Run) -> list[RunShape]:
        with self._database.reading() as connection:
            return list((tuned if run.kind == "tune" else judged)(connection, run.id))

    def search_behind(self, shape: ShapeRow) -> int | None:
        """The id of the study whose search found the shape's winner."""
        with self._database.reading() as connection:
            return found[0] if (found := search_behind(connection, shape)) else None

    def study_trials(self, study_id: int) -> list[Trial]:
        """Oldest first."""
        with self._database.reading() as connection:
            return trials.of_study(connection, study_id)
