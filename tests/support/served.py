"""A user's kernel as the service knows it: from the database alone."""

from support.winners import crown
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Status, Trial
from tiletune.autotune.values.schema import Schema

FIELDS = (Field("n"), Field("dtype", "dtype", "bf16", choices=("bf16", "f32")))
SCALE = Schema("scale", FIELDS, {"block": tuple(range(1, 9))}, ("n",))


def tune_scale(store):
    """n=1024 and n=4096, each with its winner and one trial that does not fit. Gives their studies."""
    studies = [crown(store, SCALE, {"n": n}, {"block": block}) for n, block in ((1024, 2), (4096, 4))]
    for study in studies:
        store.record(study, [Trial(Config(block=8), Status.UNFIT, detail="<b>out of shared memory</b>")])
    return studies
