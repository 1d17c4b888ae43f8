"""What the layer's kernels compile to, for GPUs that are not there."""

import re

import torch

import tiletune
from support.cross_compile import TARGETS, cross_compile
from support.experts import WAYS


def call(tokens, hidden=2048, transposed=False, config=None, **options):
    """A Qwen3 layer with a quarter of its experts."""
    new = lambda *size: torch.empty(size, dtype=torch.bfloat16)  # noqa: E731
    weights = [new(32, k, n).mT if transposed else new(32, n, k) for n, k in ((1536, hidden), (hidden, 768))]
    ids = torch.empty(tokens, 8, dtype=torch.int64)
    tiletune.experts(new(tokens, hidden), *weights, ids, new(tokens, 8), config=config, **options)


def default_calls():
    call(1)
    call(8)


def test_defaults_compile_and_fit_on_every_target_and_chain_only_where_the_hardware_can():
    for arch, launches in cross_compile(default_calls).items():
        names = [
            "_up_unsorted",
            "_down_unsorted",
            "_sort_few",
            "grouped_kernel",
            "grouped_kernel",
            "_combine",
        ]
        assert [launch.name for launch in launches] == names
        assert max(launch.shared_bytes for launch in launches) <= TARGETS[arch].shared_bytes
        waits = ["griddepcontrol.wait" in launch.assembly for launch in launches]
        assert waits == [arch in ("sm_90", "sm_100") and i not in (0, 2) for i in range(6)]


def hopper_calls():
    call(
        4096,
        2112,
        config=WAYS["specialised"] | {"up_block_n": 128, "up_block_k": 128, "down_schedule": "paired"},
    )


def test_the_gatherer_copies_16_bytes_at_a_time_and_a_last_tile_may_be_narrow():
    launches = cross_compile(hopper_calls, ["sm_90"])["sm_90"]
    assert [launch.name for launch in launches[:5]] == [
        "_tally",
        "_sort_many",
        *["specialised_kernel"] * 2,
        "_combine",
    ]
    first = launches[2]
    assert first.name == "specialised_kernel" and first.spills == 0
    assert first.sass.count("LDGSTS.E") == first.sass.count("LDGSTS.E.BYPASS.128") == 8
    assert "cp.async.mbarrier.arrive.noinc" in first.assembly
    assert set(re.findall(r"mbarrier.init.*, (\d+);", first.assembly)) == {"129", "2", "1"}
    # That N leaves half of a tile. Both widths keep their wgmmas in flight, in both warpgroups.
    second = launches[3]
    assert second.spills == 0 and second.sass.count("WARPGROUP.DEPBAR.LE gsb0, 0x1") == 4
    assert second.sass.count("HGMMA.64x128x16") == second.sass.count("HGMMA.64x256x16") == 8
