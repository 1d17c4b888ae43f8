"""Tables line up whatever their cells hold."""

import sys

from tiletune.autotune.cli.output import print_table


def test_wide_characters_line_breaks_and_markup_stay_in_their_columns(capsys):
    print_table(["name", ">µs", "why"], [["行列", 1.5, "[red]one\ntwo"], ["a\x1b", None, ""]])
    assert capsys.readouterr().out.splitlines() == [
        "name   µs  why",
        "───────────────────",
        "行列  1.5  [red]one",
        "           two",
        "a?      -",
    ]


def test_on_a_terminal_the_widest_column_wraps_and_loses_nothing(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "20")
    print_table(["id", "why"], [[7, "needs 262144 bytes of shared memory"]])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "7   needs 262144",
        "    bytes of shared",
        "    memory",
    ]
