import gc

import pytest
import torch

from tiletune.autotune.workers import forkserver


@pytest.mark.parametrize("spelling", ["1", "true", "ON"])
def test_workers_leave_the_gpus_alone_wherever_triton_would_interpret(monkeypatch, spelling):
    monkeypatch.setenv("TRITON_INTERPRET", spelling)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    assert forkserver._import_libraries() == 0
