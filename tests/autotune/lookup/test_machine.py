"""The device that `best` answers for."""

import subprocess
import sys

import pytest

from support.cli import environment
from tiletune.autotune.lookup import machine

# A driver whose first device is the machine's second card, as CUDA's order of the fastest first can make it.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
static int started;
int cuInit(unsigned flags) { started = !getenv("NO_DEVICE"); return started ? 0 : 100; }
int cuDeviceGet(int *device, int ordinal) { *device = 1 - ordinal; return started ? 0 : 3; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%s", device ? "NVIDIA H100 80GB HBM3 MIG 1g.10gb" : "NVIDIA T400");
    return 0;
}
"""


def test_the_device_is_the_drivers_first_and_otherwise_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(machine, "_DRIVER", str(tmp_path / "driver.so"))
    assert machine.device_name() == "interpreter"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", machine._DRIVER], input=DRIVER.encode(), check=True
    )
    assert machine.device_name() == "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    for name in ("NO_DEVICE", "TRITON_INTERPRET"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "yes")
            assert machine.device_name() == "interpreter"


@pytest.mark.gpu
def test_it_is_the_device_that_torch_gets():
    import torch

    card = torch.cuda.get_device_properties(0)
    program = "from tiletune.autotune.lookup.machine import device_name; print(device_name())"
    uuid_prefix = f"GPU-{str(card.uuid)[:8]}"
    for visible, name in ((uuid_prefix, card.name), ("", "interpreter"), ("99,0", "interpreter")):
        env = environment(CUDA_VISIBLE_DEVICES=visible)
        assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip() == name
    assert machine.device_name() == card.name
