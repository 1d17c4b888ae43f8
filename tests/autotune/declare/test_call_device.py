from types import SimpleNamespace

import torch

from tiletune.autotune.declare.tunable import _device_of


def test_a_tensor_decides_the_device_before_any_object_that_names_one():
    x = torch.empty(1, device="meta")
    for other in torch.Generator(), SimpleNamespace(device=torch.device("cuda", 3)):
        assert _device_of((other, x), {}) == x.device
        assert _device_of((other,), {"x": [x]}) == x.device


def test_with_no_tensor_a_quantised_operands_gpu_decides():
    operand = SimpleNamespace(device=torch.device("cuda", 3))
    assert _device_of((torch.Generator(), operand), {}) == operand.device
