import subprocess
import sys

from support.cli import environment

PRINT_VERSIONS = """
from tiletune.autotune.declare.loading import load
from tiletune.autotune.values.catalog import builtin_schemas

for name, schema in builtin_schemas().items():
    print(name, load(schema.target).version)
"""


def versions(interpret):
    env = environment(TRITON_INTERPRET=interpret)
    lines = subprocess.check_output([sys.executable, "-c", PRINT_VERSIONS], text=True, env=env)
    return dict(line.split() for line in lines.splitlines())


def test_a_machine_with_no_gpu_agrees_with_one_that_has_on_every_kernels_version():
    compiled = versions(None)
    assert "grouped_gemm" in compiled
    assert versions("1") == compiled
