import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiletune
from support.cli import environment
from tiletune.autotune.declare.loading import load
from tiletune.autotune.engines.engine import engines
from tiletune.autotune.values.catalog import builtin_schemas

PRINT_VERSIONS = """
from tiletune.autotune.declare.loading import load
from tiletune.autotune.engines.engine import engines
from tiletune.autotune.values.catalog import builtin_schemas

for name in builtin_schemas().keys() - {engine.schema.name for engine in engines().values()}:
    print(name, load(name).version)
"""
# Fills every cache on the way to a launch, and imports what only tracing needs.
CALL_EVERYTHING = """
import torch, tiletune
from torch.fx.experimental.proxy_tensor import make_fx

def call_everything(x):
    a, b, out = x[:, :4], x[:, 4:8], x[:, 8:]
    tiletune.gemm(a, b, out=out, config={"split_k": 2})
    tiletune.grouped_gemm(a, b[None], torch.tensor([4], dtype=torch.int32))
    tiletune.grouped_gemm_list([a], [b], out=[out], alpha=[2.0])
    tiletune.rope_(a[:, None], b[:, None])
    tiletune.fill_random_(a, seed=1)
    tiletune.fill_random_(a, key=0x9E3779B97F4A7C15)
    tiletune.fast_divmod(x.int(), 3)
    return tiletune.linear_combination(a, b, beta=1.0)

call_everything(torch.randn(4, 12))
make_fx(call_everything)(torch.randn(4, 12))
"""


def versions(before="", **variables):
    program = [sys.executable, "-c", before + PRINT_VERSIONS]
    lines = subprocess.check_output(program, text=True, env=environment(**variables))
    return dict(line.split() for line in lines.splitlines())


@pytest.fixture(scope="module")
def fresh():
    """As a process with a GPU computes them, before it has called anything."""
    return versions(TRITON_INTERPRET=None)


def test_a_version_is_the_same_in_the_interpreter_and_after_any_calls(fresh):
    assert "grouped_gemm" in fresh
    assert versions(CALL_EVERYTHING, TRITON_INTERPRET="1") == fresh


def test_an_edit_on_the_way_of_a_served_call_changes_the_version(fresh, tmp_path):
    copy = shutil.copytree(Path(tiletune.__file__).parent, tmp_path / "tiletune")
    for file, old, new in [
        ("gemm/launch/cache.py", "x.shape, x.stride(),", "x.shape,"),
        ("rope/api.py", "return q, k", "return k, q"),
    ]:
        path = copy / "kernels" / file
        path.write_text(path.read_text().replace(old, new))
    edited = versions(f"import sys; sys.path.insert(0, {str(tmp_path)!r})", TRITON_INTERPRET=None)
    changed = {name for name in fresh if edited[name] != fresh[name]}
    assert {"gemm", "grouped_gemm", "rope"} <= changed
    assert not changed & {"fast_divmod", "fill_random", "linear_combination"}


@pytest.mark.parametrize(
    "name", sorted(builtin_schemas().keys() - {e.schema.name for e in engines().values()})
)
def test_a_kernel_names_the_public_function_that_fronts_it(name):
    kernel = load(builtin_schemas()[name].target)
    function = pkgutil.resolve_name(kernel.served_by)
    assert function is getattr(tiletune, function.__name__)
    assert function.tunable.served_by == kernel.served_by
