"""The fields and knobs of `fill_random`. Free of torch."""

from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema

MAX_PROGRAMS = 2**31 - 1

FILL_RANDOM = Schema(
    name="fill_random",
    fields=(
        Field("n", maximum=2**40),
        Field("dtype", "dtype", "u32", choices=("u32", "i32", "f32", "f16", "bf16")),
    ),
    space={
        "block": (512, 1024, 2048, 4096, 8192),
        "num_warps": (4, 8),
        "max_programs": (MAX_PROGRAMS, 65_536, 16_384, 4096, 1024),
    },
    nearest=("n",),
    target="tiletune.kernels.random.tunable:fill_random",
)
SCHEMAS = (FILL_RANDOM,)
