"""The fields and knobs of `fast_divmod`. Free of torch."""

from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema

FAST_DIVMOD = Schema(
    name="fast_divmod",
    fields=(Field("n", maximum=2**40), Field("dtype", "dtype", "u32", choices=("u32", "i32"))),
    space={
        "block": (256, 512, 1024, 2048, 4096, 8192),
        "num_warps": (4, 8, 16),
        "evict_first": (False, True),
    },
    nearest=("n",),
    target="tiletune.kernels.divmod.tunable:fast_divmod",
)
SCHEMAS = (FAST_DIVMOD,)
