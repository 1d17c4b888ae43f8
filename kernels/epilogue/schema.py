"""The fields and knobs of `linear_combination`. Free of torch."""

from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.epilogue.fields import ACTIVATION, DTYPE, OUT_DTYPE, SOURCE, with_out_dtype

LINEAR_COMBINATION = Schema(
    name="linear_combination",
    fields=(Field("n", maximum=2**40), DTYPE, ACTIVATION, SOURCE, OUT_DTYPE),
    space={
        "block": (256, 512, 1024, 2048, 4096, 8192),
        "num_warps": (4, 8, 16),
        "evict_first": (False, True),
    },
    nearest=("n",),
    target="tiletune.kernels.epilogue.tunable:linear_combination",
    complete=with_out_dtype,
)
SCHEMAS = (LINEAR_COMBINATION,)
