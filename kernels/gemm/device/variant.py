"""The compile-time choices of a GEMM kernel, passed as one argument."""

from typing import NamedTuple

import triton.language as tl

# Sizes and strides do not specialise a kernel, so shapes share its compiles. Variant tells what matters.
UNSPECIALISED = (
    *("m", "n", "k", "groups", "row_tiles", "band", "split_k", "idle", "prefetched_k"),
    *("offs_0", "alpha_0", "beta_0"),
    *("a_0", "a_1", "b_0", "b_1", "b_2", "out_0", "out_1", "source_0", "source_1", "bias_0", "bias_1"),
)


class Variant(NamedTuple):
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
    has_source: bool  # where not, its pointer is a stand-in: a tuple on the device cannot hold None
    has_bias: bool
    alpha_in_memory: bool
    beta_in_memory: bool
    prefetch: bool = False  # fetch the descriptors and the start of A and B beside the offsets

    def as_argument(self) -> "Variant":
        return Variant._make(map(tl.constexpr, self))
