"""Reads back what `triton_autotune` stored."""

from tiletune.autotune.store.store import Store


def latest(db, knob):
    """The last trial for each value of a knob."""
    with Store.open(db, read_only=True) as store:
        return {item.trial.config[knob]: item.trial for item in store.trials().items}


def statuses(db, knob):
    return {value: str(trial.status) for value, trial in latest(db, knob).items()}


def winner(db):
    with Store.open(db, read_only=True) as store:
        (standing,) = store.standings().items
    return max((winner.trial for winner in standing.winners), key=lambda trial: trial.measured_at)


def trial_count(db):
    with Store.open(db, read_only=True) as store:
        return len(store.trials().items)
