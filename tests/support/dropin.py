"""Kernels under `triton_autotune` whose timings a test decides, and what was stored of them."""

import triton

import tiletune
from tiletune.autotune.store.store import Store


def tuned(kernel, knob, values, launches=None, **options):
    """The last value is made out to be the fastest, so that only the vote can keep it from winning."""
    launches = [] if launches is None else launches
    configs = [triton.Config({knob: v}, pre_hook=lambda args: launches.append(args[knob])) for v in values]

    def do_bench(call, quantiles):
        call()
        return [len(values) - values.index(launches[-1])] * 3

    return tiletune.triton_autotune(configs, ["n"], do_bench=do_bench, **options)(kernel)


def latest(db, knob):
    """The last trial for each value of a knob."""
    with Store.open(db, read_only=True) as store:
        return {item.trial.config[knob]: item.trial for item in store.trials().items}


def statuses(db, knob):
    return {value: str(trial.status) for value, trial in latest(db, knob).items()}


def winner(db):
    with Store.open(db, read_only=True) as store:
        (evidence,) = store.evidence()
    return max((winner.trial for winner in evidence.winners), key=lambda trial: trial.measured_at)


def screened(db):
    """How many trials there are, less the finals, whose number depends on the timings."""
    with Store.open(db, read_only=True) as store:
        return sum(item.trial.phase == "screen" for item in store.trials().items)
