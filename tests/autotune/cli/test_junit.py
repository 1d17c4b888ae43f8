"""What `validate --junit` may write over."""

from xml.etree import ElementTree

import pytest

from support.cli import tiletune
from tiletune.autotune.cli.junit import REPORT, ReportCase, write_report
from tiletune.autotune.exchange.destination import Destination
from tiletune.autotune.values.errors import InputError


def test_it_replaces_its_own_report_but_not_another_tools(tmp_path):
    destination = Destination(str(tmp_path / "report.xml"), REPORT)
    for outcome in ("passed", "failure"):
        write_report(destination, [ReportCase("scale", "n=1", outcome, "3 µs")])
    assert ElementTree.parse(destination.path).find("testcase/failure").get("message") == "3 µs"
    destination.path.write_text('<?xml version="1.0"?><testsuite name="pytest" failures="1"/>')
    with pytest.raises(InputError, match="is not a report of `tiletune validate`"):
        write_report(destination, [])


def test_the_refusal_comes_before_the_database_is_even_opened(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    done = tiletune("validate", "--junit", "config.json", "--db", "none.db", cwd=tmp_path, status=2)
    assert "--force" in done.stderr
    assert (tmp_path / "config.json").read_text() == "{}"
