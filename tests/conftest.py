"""Chooses the GPU or the interpreter before Triton is imported, and keeps tests out of the user's data."""

import os
import signal

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and waiting BLAS threads spin

import pytest
import torch

HAS_GPU = os.environ.get("TRITON_INTERPRET") != "1" and torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("TILETUNE_") and "_TEST_" not in name]:
    del os.environ[name]
# A shell's background job ignores Ctrl-C, and so would the programs that tests start and then interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _without_skips(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skips((yield))


def _without_skips(report):
    """CI installs all that tests need, so there a skip would hide a missing step."""
    if report.skipped and os.environ.get("TILETUNE_TEST_NO_SKIPS") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = (
            "failed",
            f"{report.longrepr[-1]}, but TILETUNE_TEST_NO_SKIPS is set",
        )
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_data_folder(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
