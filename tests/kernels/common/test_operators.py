import pytest

from tiletune.kernels.common.operators import decode_config, encode_config


@pytest.mark.parametrize("config", [{}, {"block_m": "16"}, {"block_m": "16", "schedule": "not now"}])
def test_a_configuration_passes_through_an_operator_as_one_line(config):
    text = encode_config(config)
    assert "\n" not in text
    assert decode_config(text) == config
