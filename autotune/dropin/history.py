"""What a study's stored trials say: what won, and what must not be launched."""

from collections.abc import Collection, Sequence
from datetime import timedelta

from tiletune.autotune.dropin.notes import Suspect
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Trial, now

# A death with no cause on record may have been a `kill -9` of a healthy program. It is forgiven once.
UNEXPLAINED = "the process ended while this configuration was running"
PARDON_AFTER = timedelta(days=1)


class History:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self._latest = {trial.config: trial for trial in trials}
        self._screened = {trial.config for trial in trials if trial.phase is Phase.SCREEN}

    def blame(self, suspects: Sequence[Suspect]) -> list[Trial]:
        """Many compile at once, so without a signal none of them is blamed."""
        trials = []
        for suspect in suspects:
            if suspect.signal:
                detail = f"its {suspect.stage} killed the process: {suspect.signal}"
            elif suspect.stage == "compile" or self.is_barred(suspect.config):
                continue
            else:
                last = self._latest.get(suspect.config)
                is_repeat = last and last.status is Status.CRASHED
                detail = f"{UNEXPLAINED}, twice" if is_repeat else UNEXPLAINED
            trials.append(Trial(suspect.config, Status.CRASHED, detail=detail, check="unchecked"))
        self._latest |= {trial.config: trial for trial in trials}
        return trials

    def is_barred(self, config: Config) -> bool:
        last = self._latest.get(config)
        if last is None or last.status is not Status.CRASHED:
            return False
        return last.detail != UNEXPLAINED or now() - last.measured_at < PARDON_AFTER

    def winner(self, configs: Collection[Config]) -> Config | None:
        """The fastest finalist among `configs`."""
        finals = [t for t in self._latest.values() if t.ok and t.phase is not Phase.SCREEN]
        finals = [trial for trial in finals if trial.config in configs]
        return min(finals, key=lambda trial: trial.latency_us or 0.0).config if finals else None

    def covers(self, configs: Collection[Config]) -> bool:
        """Whether each has been tried, and none is owed another try."""
        return all(
            config in self._latest
            and (self._latest[config].status is not Status.CRASHED or self.is_barred(config))
            for config in configs
        )

    def came_alone(self, winner: Config) -> bool:
        """Whether it came in an export of winners, which leaves behind the trials that it beat."""
        return winner not in self._screened

    def has_failed(self, config: Config) -> bool:
        return config in self._latest and not self._latest[config].ok
