"""`pytest --tiletune` makes a test of each stored winner. pytest loads this in every run, so it is small."""

from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tiletune")
    group.addoption("--tiletune", action="store_true", help="Check each stored winner. Writes nothing.")
    group.addoption("--tiletune-db", metavar="DB", help="The database or export. Implies --tiletune.")
    group.addoption(
        "--tiletune-load",
        metavar="FILE_OR_MODULE",
        action="append",
        default=[],
        help="Where kernels are declared, if not where they were tuned.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    option = collector.config.option
    if isinstance(collector, pytest.Session) and (option.tiletune or option.tiletune_db):
        from tiletune.winner_tests import StoredWinners

        report.result.append(StoredWinners.from_parent(collector, name="tiletune", nodeid="tiletune"))
    return report
