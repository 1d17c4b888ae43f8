"""The shape fields that describe an epilogue. Free of torch."""

from typing import Any

from tiletune.autotune.values.fields import Field

ACTIVATIONS = ("none", "relu", "silu", "gelu", "gelu_tanh")
FLOAT_NAMES = ("bf16", "f16", "f32")

DTYPE = Field("dtype", "dtype", "bf16", choices=FLOAT_NAMES)
ACTIVATION = Field("activation", "str", "none", choices=ACTIVATIONS)
SOURCE = Field("source", "bool", False)
OUT_DTYPE = Field("out_dtype", "dtype", required=False, choices=FLOAT_NAMES)


def with_out_dtype(values: dict[str, Any]) -> dict[str, Any]:
    return {"out_dtype": values["dtype"], **values}
