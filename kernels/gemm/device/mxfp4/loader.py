"""The staged kernel's loader warp: it chooses a program's tiles, and keeps the ring of stages full.

Tiles differ in height, so they are drawn from a counter. Under split-K a program takes every n-th instead,
and those of the last wave are cut into slices. A band runs on from one group into the next: short tiles wait
for memory and tall ones for the tensor cores, so it pays to mix them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.matrices import ragged
from tiletune.kernels.gemm.device.schedule import (
    count_row_tiles,
    divide,
    filled_tile,
    in_bands,
    read_groups,
    share_of,
    split_last_wave,
)
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import Tiles, draw
from tiletune.kernels.gemm.device.specialised.renamed import tma_load
from tiletune.kernels.gemm.device.specialised.rings import Board, Job
from tiletune.kernels.gemm.device.types import Steps, Tile, Variant


class Sources(NamedTuple):
    """A block of `a` is a part of a tile's rows by an atom. Gates that lie apart have their own block."""

    a: tma.tensor_descriptor
    codes: tma.tensor_descriptor
    scales: tma.tensor_descriptor


class Stages(NamedTuple):
    """Each ring has its source's blocks, one stage after another. A stage of `a` is [atoms, parts]."""

    a: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def load(sources: Sources, stages: Stages, board: Board, work: Tiles, V: Variant) -> None:
    table, row_tiles, offsets_fall = None, work.row_tiles, False
    if V.groups > 0:
        lanes = gl.arange(0, V.lanes, gl.BlockedLayout([V.lanes // 32], [32], [1], [0]))
        table = read_groups(work.offs, work.offs_stride, lanes, work.groups, work.m, V)
        row_tiles, offsets_fall = count_row_tiles(table)
    column_tiles = gl.cdiv(work.n, V.block_n // V.per_output)
    tiles = row_tiles * column_tiles
    whole, parts = tiles, 1
    if V.pieces > 0:
        whole, parts = split_last_wave(tiles, work.split_k)
    jobs = gl.where(offsets_fall, -1, whole + (tiles - whole) * parts)
    job, turn, slot, phase = gl.program_id(0), 0, 0, 1
    while job < jobs:
        number, slices, steps = job, 1, Steps(0, gl.cdiv(work.k, V.block_k))
        if V.pieces > 0 and job >= whole:
            beyond, part = divide(gl.program_id(0), parts)
            number, slices, steps = whole + beyond, parts, share_of(steps, part, parts)
        down, across = divide(number, column_tiles)
        down, across = in_bands(down, across, row_tiles, column_tiles, work.band)
        tile = filled_tile(down, across, table, work.m, V)
        count = steps.end - steps.first
        rings.announce(board, turn, Job(tile.group, tile.row, tile.column, tile.end, count, slices))
        for step in range(steps.first, steps.end):
            mbarrier.wait(stages.free.index(slot), phase)
            _fill(sources, stages, slot, tile, step, work.n, V)
            slot, phase = rings.advance(slot, phase, V.stages)
        job = gl.num_programs(0) + (job if V.pieces > 0 else draw(work.tickets, jobs, "relaxed"))
        turn += 1
    rings.announce(board, turn, Job(-1, jobs, 0, 0, 0, 0))


@gluon.jit
def _fill(
    sources: Sources, stages: Stages, slot: gl.tensor, tile: Tile, step: gl.tensor, n: gl.tensor, V: Variant
) -> None:
    """Only the parts that hold rows are loaded."""
    height: gl.constexpr = sources.a.block_type.shape[2]
    parts: gl.constexpr = V.block_m // height
    sides: gl.constexpr = V.block_n // 16 // sources.codes.block_type.shape[1]
    atoms: gl.constexpr = V.block_k // 64
    arrival, needed = stages.full.index(slot), gl.minimum(gl.cdiv(tile.end - tile.row, height), parts)
    for i in gl.static_range(1, parts + 1):
        mbarrier.expect(
            arrival, V.block_n * V.block_k * 17 // 32 + 2 * i * height * V.block_k, pred=needed == i
        )
    for side in gl.static_range(sides):
        strip, into = (tile.column * (V.per_output // sides) + side * n) // 16, slot * sides + side
        tma_load(sources.codes, [tile.group, strip, step * 4 * atoms, 0], arrival, stages.codes.index(into))
        tma_load(sources.scales, [tile.group, strip, step * 32 * atoms], arrival, stages.scales.index(into))
    for atom in gl.static_range(atoms):
        for i in gl.static_range(parts):
            corner = ragged(tile.row + i * height, tile.end, step * V.block_k + atom * 64)
            tma_load(
                sources.a, corner, arrival, stages.a.index((slot * atoms + atom) * parts + i), i < needed
            )
