"""Launches that start while the one before them on the stream is ending: programmatic dependent launch.

A chained kernel's programs take their places once every program of the one before has called
`let_next_start`. Until they return from `wait_for_previous`, they must not touch what that one writes, nor
write what it reads.
"""

import torch
import triton
import triton.language as tl

from tiletune.autotune.declare.runtime import describe


def can_chain(device: torch.device) -> bool:
    arch = describe(device).arch
    return arch.startswith("sm_") and int(arch[3:]) >= 90


def chain_options(chained: bool) -> dict[str, bool]:
    """Other vendors' back ends do not know the option."""
    return {"launch_pdl": True} if chained else {}


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def let_next_start(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        code: tl.constexpr = "griddepcontrol.launch_dependents; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)
