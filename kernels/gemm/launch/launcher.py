"""Which kernel a problem gets, and its launch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tiletune.kernels.common.launching import is_current, mark_written, on_device
from tiletune.kernels.common.relaunch import can_relaunch, is_watched
from tiletune.kernels.gemm.arguments import check_apart, check_problem, part_options, split_list
from tiletune.kernels.gemm.launch import listed, mxfp4, portable, rowwise, scaled, specialised, stacked
from tiletune.kernels.gemm.launch.plan import Plan
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import SCHEDULES, Knobs, check_knobs, check_stack_knobs

_KERNELS = {
    "portable": (portable.supports, portable.plan),
    "specialised": (specialised.supports, specialised.plan),
    "rowwise": (rowwise.supports, rowwise.plan),
    "direct": (mxfp4.supports_direct, mxfp4.plan_direct),
    "staged": (mxfp4.supports_staged, mxfp4.plan_staged),
}
_FOR_ANY_FP8 = Knobs(64, 64, 128, 1, 4, 3, 8, swap=False, tma=True)


def make_plan(problem: Problem, knobs: Knobs) -> Plan:
    """`problem` has its `out`. A winner may meet strides, or a device, that it was not tuned on."""
    knobs = knobs._replace(split_k=max(1, min(knobs.split_k, triton.cdiv(problem.k, knobs.block_k))))
    if problem.is_stacked:
        return stacked.plan(problem, knobs)
    kernel = SCHEDULES[knobs.schedule].kernel
    is_scaled = kernel == "specialised" and problem.b_format.kind == "fp8"
    supports, plan = (scaled.supports, scaled.plan) if is_scaled else _KERNELS[kernel]
    if problem.b_format.kind in SCHEDULES[knobs.schedule].formats and supports(problem, knobs):
        return plan(problem, knobs)
    if problem.b_format.kind == "fp8" and kernel != "portable":
        return portable.plan(problem, _FOR_ANY_FP8._replace(band=knobs.band))
    if kernel in ("direct", "staged"):
        return portable.plan(problem, mxfp4.for_portable(knobs))
    # Tiled needs no more shared memory than the winner did, but would split all tiles, not a last wave.
    warps = 8 if kernel == "specialised" else knobs.num_warps
    return portable.plan(problem, knobs._replace(schedule="tiled", split_k=1, num_warps=warps))


def _checked(knobs: Mapping[str, Any]) -> Knobs:
    check_knobs(knobs)
    return Knobs(**knobs)


class Launcher:
    """For checked problems that differ only in addresses and numbers. It plans at the first."""

    def __init__(self, problem: Problem, knobs: Mapping[str, Any]) -> None:
        if problem.is_stacked:
            check_stack_knobs(knobs)
        self._knobs, self._device = _checked(knobs), problem.a.device
        like = {"dtype": problem.result_dtype, "device": self._device}
        self._allocate = functools.partial(torch.empty, *problem.result_shape, **like)
        self._plan: Plan | None = None
        self._relaunch: Callable[[Sequence[Any]], None] | None = None

    def run(self, problem: Problem) -> Tensor:
        out = problem.out
        if out is None:
            out = self._allocate()
        else:
            check_apart(problem)
            mark_written(out)
        if self._relaunch and not is_watched() and is_current(self._device):
            self._relaunch((*problem, out))
        elif out.numel():
            with on_device(self._device):
                self._launch(problem._replace(out=out))
        return out

    def _launch(self, problem: Problem) -> None:
        if self._relaunch and not is_watched():
            return self._relaunch((*problem, problem.out))
        plan = self._plan = self._plan or make_plan(problem, self._knobs)
        compiled = plan.launch(problem)
        if not self._relaunch and can_relaunch(compiled):
            self._relaunch = plan.bind(problem, compiled)


def _launch(problem: Problem, grouped: bool, knobs: Mapping[str, Any]) -> Tensor:
    check_problem(problem, grouped)
    return Launcher(problem, knobs).run(problem)


def grouped_gemm(a: Tensor, b: Tensor, offs: Tensor | None = None, **options: Any) -> Tensor:
    """`options` are the epilogue's arguments and every knob."""
    epilogue, knobs = part_options(options)
    return _launch(Problem(a, b, offs, **epilogue), True, knobs)


def gemm(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    epilogue, knobs = part_options(options)
    return _launch(Problem(a, b, **epilogue), False, knobs)


def grouped_gemm_list(a_list: Sequence[Tensor], b_list: Sequence[Tensor], **options: Any) -> list[Tensor]:
    epilogue, given = part_options(options)
    problems, knobs = split_list(a_list, b_list, **epilogue), _checked(given)
    for problem in problems:
        check_apart(problem)
    for problem in problems:
        if problem.out is not None:
            mark_written(problem.out)
    outs = [problem.output() for problem in problems]
    work = {place: problems[place]._replace(out=out) for place, out in enumerate(outs) if out.numel()}
    if work:
        first = next(iter(work.values()))
        with on_device(first.a.device):
            listed.plan(work, knobs).launch(first)
    return outs
