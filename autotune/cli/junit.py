"""The report of `tiletune validate --junit`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from tiletune.autotune.cli.output import printable
from tiletune.autotune.exchange.destination import Destination, FileKind

_SUITE = "tiletune validate"
# Another tool's report is not of this kind: replacing it would hide that tool's failures from CI.
REPORT = FileKind(
    f"a report of `{_SUITE}`", re.compile(rf'<\?xml[^>]*>\s*<testsuite name="{_SUITE}"'.encode())
)

CaseResult = Literal["passed", "failure", "skipped"]


@dataclass(frozen=True)
class ReportCase:
    kernel: str
    name: str
    outcome: CaseResult
    message: str


def write_report(destination: Destination, cases: Sequence[ReportCase]) -> None:
    counts = Counter(case.outcome for case in cases)
    suite = ElementTree.Element(
        "testsuite",
        name=_SUITE,
        tests=str(len(cases)),
        failures=str(counts["failure"]),
        errors="0",
        skipped=str(counts["skipped"]),
    )
    for case in cases:
        element = ElementTree.SubElement(
            suite, "testcase", classname=printable(case.kernel), name=printable(case.name)
        )
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = printable(case.message)
        else:
            ElementTree.SubElement(element, case.outcome, message=printable(case.message))
    with destination.writing() as file:
        file.write(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True).decode())
