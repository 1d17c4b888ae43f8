"""The named values that the GEMM kernels pass around.

Triton ignores `do_not_specialize` inside a tuple. So a kernel takes its sizes and strides flat, as `a_0` and
`a_1`, and builds these on entry. A device function cannot return one that holds None, and no field can be
called `values` or `type`, which Triton's own tuple has.
"""

from typing import Any, NamedTuple

import triton.language as tl

# Sizes and strides do not specialise a kernel, so shapes share its compiles. Variant tells what matters.
UNSPECIALISED = (
    *("m", "n", "k", "groups", "row_tiles", "band", "split_k", "idle", "prefetched_k", "wave"),
    *("offs_0", "alpha_0", "beta_0"),
    *("a_0", "a_1", "b_0", "b_1", "b_2", "out_0", "out_1", "source_0", "source_1", "bias_0", "bias_1"),
    *("a_scales_0", "a_scales_1", "b_scales_0", "b_scales_1", "b_scales_2"),
)


class Variant(NamedTuple):
    """A kernel's compile-time choices."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    swap: bool  # compute the transpose, so that the weights fill the 64-row side of wgmma
    pieces: int  # how many programs share the sum over split-K slices; 0 for no split
    schedule: str
    a_unit: int  # which of A's two dimensions has stride 1; -1 for neither
    b_unit: int
    out_unit: int  # the same for the output, the source and the bias together
    a_align: int  # A's other stride and its unit dimension are multiples of this many elements
    b_align: int
    out_align: int
    groups: int  # a power of two, no less than the number of groups; 0 for a dense GEMM
    lanes: int  # how many threads share the search for a group
    tf32: bool
    activation: str
    has_source: bool  # where not, its pointer is a stand-in
    has_bias: bool
    alpha_in_memory: bool
    beta_in_memory: bool
    chained: bool = False  # to the launch before it
    gathers: bool = False  # A's rows, by an index
    per_output: int = 1  # columns of B for each of the output: 2 under a gate, which the rest describe
    interleaved: bool = False
    in_pairs: bool = False
    gate_alpha: float = 0.0
    gate_limit: float = 0.0
    a_format: str = "plain"
    b_format: str = "plain"
    a_scale_m: int = 0  # how many rows of an FP8 A share a scale; 0 for all
    a_scale_k: int = 0
    b_scale_n: int = 0
    b_scale_k: int = 0
    scaling: str = ""  # what the scales multiply: "elements", "steps" or the "total"
    precision: str = ""  # of a product of elements that were scaled to f32


class Matrix(NamedTuple):
    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


class Operand(NamedTuple):
    """A, or one group's B. It is read through `tma` unless that is None."""

    matrix: Matrix
    tma: tl.tensor_descriptor
    row_index: tl.tensor = None  # where A is gathered: its row for each of the output's
    scales: Any = None  # a Matrix, where it is quantised


class Product(NamedTuple):
    a: Operand
    b: Operand
    n: tl.tensor
    k: tl.tensor


class Factor(NamedTuple):
    """alpha or beta: a number, or a pointer with its stride from group to group."""

    given: tl.tensor
    stride: tl.tensor


class Output(NamedTuple):
    """Where the sums go, and the epilogue's arguments. The bias has a row for each group."""

    matrix: Matrix
    n: tl.tensor
    source: Matrix
    bias: Matrix
    alpha: Factor
    beta: Factor


class Tile(NamedTuple):
    """Its first row and column, and the row that it must not reach."""

    group: tl.tensor
    row: tl.tensor
    column: tl.tensor
    end: tl.tensor


class Steps(NamedTuple):
    """A stretch of K, in blocks of `block_k`. `end` is left out."""

    first: tl.tensor
    end: tl.tensor


class Scratch(NamedTuple):
    """Partial sums, each written before it is read, and counters, which are found and left zero."""

    partials: tl.tensor
    counters: tl.tensor


class Slice(NamedTuple):
    """Slice `part` of the `parts` that K is cut into, for the split tile numbered `tile`."""

    scratch: Scratch
    tile: tl.tensor
    part: tl.tensor
    parts: tl.tensor
