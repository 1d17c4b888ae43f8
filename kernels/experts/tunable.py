"""The expert layer, declared to the tuner."""

import math
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.declare.runtime import torch_dtype
from tiletune.autotune.declare.tunable import Keywords, Tolerance, tunable
from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.experts import choices, forward, reference, schema
from tiletune.kernels.experts.layer import Layer, fields_of
from tiletune.kernels.formats.inputs import random_operand
from tiletune.kernels.formats.operand import Operand

# A rounding to FP8 is off by 2.7%, as a root mean square. Were the layer's and the reference's wholly
# independent, they would differ by √2 of that, and by √(2/π) of that again on average.
_MEAN_OF_FP8_ROWS = 0.027 * 2 / math.sqrt(math.pi)


def route(tokens: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    """Ids and weights, the same every time. Experts have a bias of half the logits' spread, as if trained."""
    like: dict[str, Any] = {
        "generator": torch.Generator().manual_seed(0),
        "dtype": torch.float32,
        "device": "cpu",
    }
    count = max(experts, top_k)  # a device may hold fewer experts than a token chooses
    logits, ids = (torch.randn(tokens, count, **like) + torch.randn(count, **like) / 2).topk(top_k)
    return ids, logits.softmax(-1)


def inputs(
    device: torch.device, tokens: int, experts: int, top_k: int, hidden: int, width: int, **shape: Any
) -> tuple[Any, ...]:
    like = {"device": device, "dtype": shape["dtype"]}

    def matrices(step: str, rows: int, columns: int) -> Operand:
        of, transposed = schema.weights_format(step, shape), shape["layout"] == "nn"
        return random_operand((experts, rows, columns), of, transposed, max(columns, 1) ** -0.5, **like)

    rows, (ids, weights) = width * (1 + shape["gated"]), route(tokens, experts, top_k)
    keywords = Keywords({name: shape[name] for name in ("activation", "interleaved", "tf32")})
    if shape["activation"] == schema.CLAMPED_SWIGLU:
        keywords["limit"] = 2.0  # which these sums reach
    if "quantize_rows" in shape:
        keywords["quantize_rows"] = shape["quantize_rows"]
    if shape["bias"]:
        keywords["gate_up_bias"] = torch.randn(experts, rows, **like) / 2
        keywords["down_bias"] = torch.randn(experts, hidden, **like) / 2
    operands = (
        torch.randn(tokens, hidden, **like),
        matrices("up", rows, hidden),
        matrices("down", hidden, width),
    )
    return *operands, ids.to(device), weights.to(**like), keywords


def _tolerance(shape: Shape) -> Tolerance:
    rounded = _steps_of_rounding(shape) * torch.finfo(torch_dtype(shape["dtype"])).eps
    if shape.get("quantize_rows"):
        # The last bits of a sum may tip one of the gate's results to the next step of FP8, an eighth away.
        # That is this share of the output, for a result of 8 deviations and a weight of 4. In a narrow layer
        # one term is the whole output, of 4 deviations.
        tipped = min(4 * max(shape["width"], 1) ** -0.5, 4 / 8)
        # Its weights have 1 deviation on average, and it belongs to one token.
        mean = _MEAN_OF_FP8_ROWS + tipped / 4 / max(shape["tokens"], 1)
        return {"worst": tipped + rounded + 2.0**-8, "mean": mean}
    if shape["dtype"] != "f32":
        return rounded
    return 0.02 if shape["tf32"] else None  # TF32 drops 13 bits of each operand, in both GEMMs


def _steps_of_rounding(shape: Shape) -> float:
    """How far off rounding can leave the worst element, relative to the result's root mean square.

    A rounding adds an error of 0.21 steps, as a root mean square. The gate, its up, their product and the row
    after `down` are rounded, and an activation magnifies the gate's error by up to 1.2. That makes 0.45 steps
    of a token's own scale, normally distributed. The result's rounding adds half a step at most.
    """
    ids, weights = route(shape["tokens"], shape["experts"], shape["top_k"])
    elements, squares = (
        shape["tokens"] * shape["hidden"],
        (weights * (ids < shape["experts"])).square().sum(1),
    )
    if not (elements and squares.any()):  # the result is empty, or zero
        return 0.0
    # A token's scale follows its routing weights, and chance too where it sums few gated values.
    largest_scale = math.sqrt(squares.max() / squares.mean() + 256 / min(shape["width"] or 1, elements))
    deviations = math.sqrt(2 * math.log(1e6 * elements))  # which under one result in a million exceeds
    return 0.5 + 0.45 * deviations * largest_scale


def _weights_of_an_expert(shape: Shape) -> int:
    return (2 + shape["gated"]) * shape["hidden"] * shape["width"]


def _bytes(shape: Shape) -> float:
    """The weights of the experts that are chosen, the tokens and the result."""
    ids, _ = route(shape["tokens"], shape["experts"], shape["top_k"])
    hidden, width, dtype = shape["hidden"], shape["width"], shape["dtype"]
    up, down = (schema.weights_format(step, shape) for step in schema.GEMMS)
    each = up.bytes_of(width * (1 + shape["gated"]), hidden, dtype) + down.bytes_of(hidden, width, dtype)
    return len(ids[ids < shape["experts"]].unique()) * each + 2 * shape["tokens"] * hidden * itemsize(dtype)


EXPERTS = tunable(
    schema=schema.EXPERTS,
    inputs=inputs,
    reference=reference.experts,
    key=lambda *args, **options: fields_of(Layer(*args, **options)),
    tolerance=_tolerance,
    flops=lambda shape: 2.0 * shape["tokens"] * shape["top_k"] * _weights_of_an_expert(shape),
    bytes=_bytes,
    default=choices.default,
    shortlist=choices.shortlist,
    refinements=choices.REFINEMENTS,
    served_by="tiletune.kernels.experts.api:experts",
)(forward.experts)
