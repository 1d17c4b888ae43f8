"""Choosing a winner among the screened configurations."""

from collections.abc import Mapping

from tiletune.autotune.sweep.station import Station
from tiletune.autotune.values import evidence
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Trial

FINAL_SEED = 1


def hold_finals(
    station: Station, latest: Mapping[Config, Trial], incumbent: Config | None, default: Config | None
) -> None:
    """Checks the fastest again on a second seed, and times them beside the incumbent and the baselines.

    `default`, where given, is timed as the baseline of that name. It can win if the search had it too.
    """
    ranked = sorted((t for t in latest.values() if t.ok), key=lambda trial: trial.latency_us or 0.0)
    if not ranked:
        return
    with station.inputs(FINAL_SEED) as problem:
        while ranked:
            device = station.lane.device
            finalists = evidence.finalists(ranked, device)
            leaders, ranked = set(finalists), ranked[len(finalists) :]
            finalists += [] if incumbent is None else [incumbent]
            finalists += (
                [default] if default is not None and default in latest and not device.simulated else []
            )
            entrants = list(dict.fromkeys(finalists + ([default] if default else [])))
            trials, race = station.race(problem, station.check(problem, entrants, Phase.FINAL))
            ours = [trial for trial in trials if trial.config in finalists]
            station.record(ours)
            passed = {trial.config for trial in ours if trial.ok}
            if passed:
                baselines = race.peers | (
                    {"default": race.configs[default]} if default in race.configs else {}
                )
                station.store.record_baselines(station.study, baselines, station.run)
            # The incumbent or the default may pass where the leaders fail, and yet be slower than the next.
            if passed & leaders:
                return
            failed = set(finalists) - passed
            ranked = [trial for trial in ranked if trial.config not in failed]
            incumbent, default = (None if config in failed else config for config in (incumbent, default))
