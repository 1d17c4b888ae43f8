"""A small database of made-up results whose every statistic can be worked out by hand."""

import dataclasses

from support.winners import H100, SIMULATOR, TODAY
from tiletune.autotune.store.studies import shape_key
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import (
    Phase,
    Status,
    Study,
    Timing,
    Trial,
    Validation,
    Verdict,
    Workload,
)
from tiletune.autotune.values.schema import Schema

SPACE = {"split_k": (1, 2), "block_m": (16, 32), "block_n": (16, 32), "swap": (False, True)}
MATMUL = Schema("matmul", (Field("m"), Field("dtype", "dtype", "bf16")), SPACE, ("m",))
UPGRADED = dataclasses.replace(TODAY, triton="3.8.0")
BEST = Config(split_k=2, block_m=32, block_n=16, swap=False)
SECOND = BEST.replace({"split_k": 1})
THIRD = BEST.replace({"block_m": 16, "swap": True})
TOO_BIG = BEST.replace({"block_n": 32})


def key(study):
    return shape_key(study.kernel, study.shape, study.device)


def begin(store, schema, fields, workload=None, device=H100, environment=TODAY):
    study = Study(schema.name, "v1", schema.parse(fields), device, environment)
    store.save_kernel(schema, "v1")
    store.note_device(device, environment)
    store.open_study(study, workload or Workload())
    return study


def tune(store, m, *, gain=2.0, second=1.5, device=H100, environment=TODAY):
    """BEST takes `m` µs, SECOND `second` times that and THIRD three times. Torch takes half the default's."""
    study = begin(store, MATMUL, {"m": m}, Workload(f"layer {m}", m * 1e8, 1e6), device, environment)
    screened = [Trial(c, Status.OK, latency_us=m * x) for c, x in ((BEST, 1), (SECOND, second), (THIRD, 3))]
    unfit = Trial(TOO_BIG, Status.UNFIT, detail=f"needs {m}000 bytes of shared memory\nin line 7")
    store.record(study, [*screened, unfit])
    store.record(study, [Trial(BEST, Status.OK, Phase.FINAL, m, 0.01, 0.002)])
    store.record_baselines(study, {"default": Timing(m * gain), "torch.mm": Timing(m * gain / 2)})
    return study


def validate(store, study, verdict, *, environment=TODAY, replacement=None):
    """Does to the store what a validation with this verdict does. Gives the study that it ran in."""
    winner, now = store.winner(study), dataclasses.replace(study, environment=environment)
    ratio = {"same": 1.0, "slower": 1.25}.get(verdict)
    store.note_device(study.device, environment)
    if ratio:
        trial = Trial(winner.trial.config, Status.OK, Phase.VALIDATION, winner.trial.latency_us * ratio)
    else:
        trial = Trial(winner.trial.config, Status.WRONG, Phase.VALIDATION, detail="a wrong row")
    store.record(now, [trial])
    if replacement:
        store.record(now, [Trial(replacement, Status.OK, Phase.VALIDATION, 99.0)])
    store.record_validation(
        Validation(winner, Verdict(verdict), trial.detail, now, trial, ratio, replacement), None
    )
    return now


def one_in_each_state(store):
    """State to study, on a GPU whose Triton was upgraded; and one simulated shape."""
    sizes = {"current": 10, "stale": 20, "slower": 30, "broken": 40}
    studies = {state: tune(store, m) for state, m in sizes.items()}
    studies["untuned"] = begin(store, MATMUL, {"m": 50})
    store.record(studies["untuned"], [Trial(BEST, Status.CRASHED, detail="an illegal access")])
    validate(store, studies["current"], "same", environment=UPGRADED)
    validate(store, studies["slower"], "slower", environment=UPGRADED)
    validate(store, studies["broken"], "broken", environment=UPGRADED, replacement=SECOND)
    return studies | {"simulated": tune(store, 60, device=SIMULATOR)}
