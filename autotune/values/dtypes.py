"""The one spelling of each dtype."""

from tiletune.autotune.values.errors import unknown

# Our spelling: torch's name, and the bytes of one element.
DTYPES = {
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "f32": ("float32", 4),
    "f64": ("float64", 8),
    "f8e4m3": ("float8_e4m3fn", 1),
    "f8e5m2": ("float8_e5m2", 1),
    "bool": ("bool", 1),
    **{f"i{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_ALIASES = {"fp16": "f16", "half": "f16", "fp32": "f32", "float": "f32", "fp64": "f64", "double": "f64"}
_SPELLINGS = _ALIASES | {alias: ours for ours, (theirs, _) in DTYPES.items() for alias in (ours, theirs)}


def dtype_name(dtype: object) -> str:
    """Our spelling of a torch dtype, or of any usual name for one."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    if text not in _SPELLINGS:
        raise unknown("dtype", text, DTYPES)
    return _SPELLINGS[text]


def itemsize(name: str) -> int:
    return DTYPES[name][1]
