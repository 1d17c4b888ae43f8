"""Choosing a winner among the screened configurations."""

import math
from collections.abc import Mapping, Sequence

from tiletune.autotune.sweep.session import ShapeSession
from tiletune.autotune.values import evidence
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Trial
from tiletune.autotune.values.work import InputsKey

FINAL_SEED = 1


def hold_finals(
    session: ShapeSession,
    latest: Mapping[Config, Trial],
    incumbent: Config | None,
    rivals: Mapping[str, Config],
) -> None:
    """Checks the fastest again on a second seed, and times them beside the incumbent and the baselines.

    Each of `rivals`, the default among them, is timed as the baseline of its name. It can win if the search
    had it too. A fault is stored either way, so that no call falls back on it.
    """
    ranked = sorted((t for t in latest.values() if t.ok), key=lambda trial: trial.latency_us or 0.0)
    if not ranked:
        return
    failed = {config for config in rivals.values() if config in latest and not latest[config].ok}
    with session.inputs(FINAL_SEED) as inputs_key:
        while ranked:
            device = session.worker.device
            finalists = evidence.finalists(ranked, device)
            leaders, ranked = set(finalists), ranked[len(finalists) :]
            sound_rivals = [config for config in rivals.values() if config not in failed]
            finalists += [] if incumbent is None or incumbent in failed else [incumbent]
            finalists += [config for config in sound_rivals if config in latest and not device.simulated]
            entrants = list(dict.fromkeys(finalists + sound_rivals))
            trials, race = session.race(inputs_key, session.check(inputs_key, entrants, Phase.FINAL))
            ours = _checked_elsewhere(session, inputs_key, [t for t in trials if t.config in finalists])
            faults = [t for t in trials if t.config not in finalists and evidence.is_fault(t)]
            session.record([*ours, *faults])
            passed = {trial.config for trial in ours if trial.ok}
            if passed:
                timed = {name: race.configs[c] for name, c in rivals.items() if c in race.configs}
                session.store.record_baselines(session.study, race.peers | timed, session.run)
            # The incumbent or a rival may pass where the leaders fail, and yet be slower than the next.
            if passed & leaders:
                return
            failed |= {*finalists, *(trial.config for trial in faults)} - passed
            ranked = [trial for trial in ranked if trial.config not in failed]


def _checked_elsewhere(session: ShapeSession, inputs_key: InputsKey, trials: Sequence[Trial]) -> list[Trial]:
    """The round, after its fastest have been checked on the kernel's other shapes until one passed."""
    outcome = {trial.config: trial for trial in trials}
    # Of two that are equally fast, the one with the greater uid wins.
    for trial in sorted(trials, key=lambda t: (-(t.latency_us or math.inf), t.uid), reverse=True):
        outcome[trial.config] = session.check_elsewhere(inputs_key, trial)
        if outcome[trial.config].ok:
            break
    return list(outcome.values())
