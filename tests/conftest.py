"""Chooses the GPU or the interpreter before Triton is imported, and keeps tests out of the user's data."""

import os

import pytest
import torch

HAS_GPU = os.environ.get("TRITON_INTERPRET") != "1" and torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("TILETUNE_") and "_TEST_" not in name]:
    del os.environ[name]


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _private_data_folder(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
