"""Choosing a winner among the screened configurations."""

from collections.abc import Mapping

from tiletune.autotune.sweep.session import ShapeSession
from tiletune.autotune.values import evidence
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Trial

FINAL_SEED = 1


def hold_finals(
    session: ShapeSession, latest: Mapping[Config, Trial], incumbent: Config | None, default: Config | None
) -> None:
    """Checks the fastest again on a second seed, and times them beside the incumbent and the baselines.

    `default`, where given, is timed as the baseline of that name. It can win if the search had it too.
    """
    ranked = sorted((t for t in latest.values() if t.ok), key=lambda trial: trial.latency_us or 0.0)
    if not ranked:
        return
    with session.inputs(FINAL_SEED) as inputs:
        while ranked:
            device = session.worker.device
            finalists = evidence.finalists(ranked, device)
            leaders, ranked = set(finalists), ranked[len(finalists) :]
            finalists += [] if incumbent is None else [incumbent]
            finalists += (
                [default] if default is not None and default in latest and not device.simulated else []
            )
            entrants = list(dict.fromkeys(finalists + ([default] if default else [])))
            trials, race = session.race(inputs, session.check(inputs, entrants, Phase.FINAL))
            ours = [trial for trial in trials if trial.config in finalists]
            session.record(ours)
            passed = {trial.config for trial in ours if trial.ok}
            if passed:
                baselines = race.peers | (
                    {"default": race.configs[default]} if default in race.configs else {}
                )
                session.store.record_baselines(session.study, baselines, session.run)
            # The incumbent or the default may pass where the leaders fail, and yet be slower than the next.
            if passed & leaders:
                return
            failed = set(finalists) - passed
            ranked = [trial for trial in ranked if trial.config not in failed]
            incumbent, default = (None if config in failed else config for config in (incumbent, default))
