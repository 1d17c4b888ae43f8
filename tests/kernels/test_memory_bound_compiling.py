"""The code that the memory-bound kernels compile to, on GPUs that need not be here."""

import re

import pytest
import torch

import tiletune
from support.cross_compile import TARGETS, cross_compile

YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def dense_calls():
    q, k, positions = empty(512, 64, 64), empty(512, 8, 64), empty(512, dtype=torch.int64)
    n = 2**20 + 1
    tiletune.rope_(q, k)
    tiletune.rope_(q, k, positions=positions, scaling=YARN, style="half")
    tiletune.rope_(q, k, cos_sin=empty(512, 64, dtype=torch.float32))
    tiletune.fill_random_(empty(n, dtype=torch.uint32), seed=0)
    tiletune.fill_random_(empty(n), seed=0, config={"block": 2048, "max_programs": 8})
    tiletune.fast_divmod(empty(n, dtype=torch.uint32), 7)
    tiletune.linear_combination(empty(n), empty(n), beta=1, activation="gelu")
    tiletune.linear_combination(empty(n), alpha=empty(1), out_dtype=torch.float32)
    tiletune.linear_combination(empty(1024, 1024)[:, :512])


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_store_16_bytes_at_a_time_with_no_spills_and_no_shared_memory(target):
    launches = cross_compile(dense_calls, [target])[target]
    assert len(launches) == 9
    for index, launch in enumerate(launches):
        assert re.search(r"st\.global\.v(4\.b32|2\.b64)|_store_dwordx4", launch.assembly), index
        assert launch.spills == 0, index
        assert launch.shared_bytes == 0, index


def calls_with_changing_numbers():
    for n, number in [(1, 1), (16, 16), (1001, 2**31 + 1), (4096, 2**32 - 1)]:
        tiletune.rope_(empty(n, 4, 16), offset=number, base=number + 1, config={"block_tokens": 2})
        tiletune.fill_random_(empty(n), key=number * 0x9E3779B97F4A7C15 % 2**64, offset=number, high=n)
        tiletune.fast_divmod(empty(n, dtype=torch.int32), number)
        tiletune.linear_combination(empty(n), alpha=number)


def test_new_sizes_offsets_keys_and_divisors_compile_nothing():
    launches = cross_compile(calls_with_changing_numbers, ["sm_90"])["sm_90"]
    assert (len(launches), len({launch.hash for launch in launches})) == (16, 4)


def smallest_rope_tile_calls():
    q, k, positions = empty(3, 4, 64), empty(3, 1, 64), empty(3, dtype=torch.int64)
    config = {"block_tokens": 1, "block_heads": 1, "num_warps": 1}
    tiletune.rope_(q, k, config=config)
    tiletune.rope_(q, k, positions=positions, scaling=YARN, style="half", config=config)
    tiletune.rope_(q, k, cos_sin=empty(3, 64, dtype=torch.float32), config=config)


def test_rope_compiles_with_a_tile_of_one_token_and_one_head():
    for target, launches in cross_compile(smallest_rope_tile_calls).items():
        assert [launch.spills for launch in launches] == [0, 0, 0], target
