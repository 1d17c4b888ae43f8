"""What a key's stored trials say: what won, what must not be launched, and what is still to be tried."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta

from tiletune.autotune.dropin.crash_journal import Suspect
from tiletune.autotune.values.evidence import StudyTrials, fold, is_fault, qualifies
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Study, Trial, Winner, now

# A death with no cause on record may have been a `kill -9` of a healthy program. It is forgiven once.
UNEXPLAINED = "the process ended while this configuration was running"
PARDON_AFTER = timedelta(days=1)


class KeyEvidence:
    """The studies are one shape's, on one device. `study` is the one that this process adds to."""

    def __init__(self, study: Study, studies: Iterable[StudyTrials]) -> None:
        self._study = study
        self._studies: dict[Study, list[Trial]] = defaultdict(list)
        for each in studies:
            self._studies[each.study] += each.trials
        self._trials = self._studies[study]
        self._index()

    def _index(self) -> None:
        self._trials.sort(key=lambda trial: trial.measured_at)
        self._latest = {trial.config: trial for trial in self._trials}
        passed_at = {trial.config: trial.measured_at for trial in self._trials if qualifies(trial)}
        failures = fold([StudyTrials(study, trials) for study, trials in self._studies.items()]).failures
        faults = (f.trial for f in failures if f.study.version == self._study.version and is_fault(f.trial))
        self._faults = {
            trial.config: trial
            for trial in reversed(list(faults))
            if passed_at.get(trial.config, trial.measured_at) <= trial.measured_at
        }

    def _winners(self, configs: Collection[Config]) -> Sequence[Winner]:
        """Each study's, newest first. Trials of a configuration that the program has dropped do not count."""
        studies = [
            StudyTrials(study, [trial for trial in trials if trial.config in configs])
            for study, trials in self._studies.items()
        ]
        return fold(studies).winners

    def add_round(self, trials: Sequence[Trial]) -> list[Trial]:
        """Gives them one time, which is after all others even where another machine's clock is ahead."""
        times = (trial.measured_at for each in self._studies.values() for trial in each)
        at = max([now(), *(time + timedelta(milliseconds=1) for time in times)])
        stamped = [replace(trial, measured_at=at) for trial in trials]
        if stamped:
            self._trials += stamped
            self._index()
        return stamped

    def blame(self, suspects: Sequence[Suspect]) -> list[Trial]:
        """Many compile at once, so without a signal none of them is blamed."""
        trials = []
        for suspect in suspects:
            if suspect.signal:
                status, detail = Status.CRASHED, f"its {suspect.stage} killed the process: {suspect.signal}"
            elif suspect.stage == "compile" or self.objection(suspect.config):
                continue
            elif self._unexplained_death(suspect.config):
                status, detail = Status.CRASHED, f"{UNEXPLAINED}, twice"
            else:
                status, detail = Status.TIMEOUT, UNEXPLAINED
            trials.append(Trial(suspect.config, status, detail=detail, check="unchecked"))
        return trials

    def _unexplained_death(self, config: Config) -> Trial | None:
        last = self._latest.get(config)
        return last if last and last.status is Status.TIMEOUT else None

    def fault(self, config: Config) -> Trial | None:
        """The trial that found it wrong or crashed under this version of the kernel, in any environment."""
        return self._faults.get(config)

    def objection(self, config: Config) -> Trial | None:
        """Why it is not launched for now."""
        death = self._unexplained_death(config)
        return self.fault(config) or (death if death and now() - death.measured_at < PARDON_AFTER else None)

    def winner(self, configs: Collection[Config]) -> Trial | None:
        """Of this version of the kernel, in this environment."""
        return next((winner.trial for winner in self._winners(configs) if winner.study == self._study), None)

    def closest_winner(self, configs: Collection[Config]) -> Trial | None:
        """Failing `winner`, the one from before an upgrade, and failing that from before an edit."""
        ours = self._study
        closest = min(
            self._winners(configs),
            key=lambda winner: (winner.study != ours, winner.study.version != ours.version),
            default=None,
        )
        return closest.trial if closest else None

    def untried(self, configs: Iterable[Config]) -> list[Config]:
        """Or owed another try."""
        return [config for config in configs if config not in self._latest or self._unexplained_death(config)]

    def is_settled(self, winner: Trial, configs: Collection[Config]) -> bool:
        """Whether another sweep among `configs` would say nothing new."""
        screened = [trial for trial in self._trials if trial.phase is Phase.SCREEN and trial.ok]
        if all(trial.config != winner.config for trial in screened):
            return True  # an export of winners leaves behind the trials that they beat
        voters = {trial.config for trial in screened if trial.measured_at == winner.measured_at}
        return not self.untried(configs) and not (is_disputed(winner) and voters - set(configs))

    def has_failed(self, config: Config) -> bool:
        return config in self._latest and not self._latest[config].ok


def is_disputed(trial: Trial) -> bool:
    """Whether its vote had no majority: the results were seen to differ, and none was found right."""
    return trial.ok and trial.check == "unchecked" and trial.error is not None
