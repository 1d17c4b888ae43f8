"""What has been measured is not measured again, unless the code that it measured has changed."""

import pytest

from support.tuning import SCALE

KERNEL = SCALE[SCALE.index("@triton.jit") : SCALE.index("@tiletune.tunable")]


def counts(desk, *options, status=0):
    result = desk.result("tune", desk.scale, "n=100", *options, status=status)
    return result["measured"], result["reused"]


def test_a_second_run_stores_nothing_and_failures_are_kept_too(desk):
    options = "--set", "block=100,512,1024"
    first = desk.result("tune", desk.scale, "n=100", *options)
    trials = desk.trials("scale")
    assert (first["measured"], first["reused"], first["failed"]) == (3, 0, 1)
    assert desk.result("tune", desk.scale, "n=100", *options) == first | {"measured": 0, "reused": 3}
    assert desk.trials("scale") == trials


def test_the_reason_is_given_where_all_that_was_asked_for_fails_beside_a_stored_winner(desk):
    desk.run("tune", desk.scale, "n=100", "--budget", 1)
    said = desk.run("tune", desk.scale, "n=100", "--set", "block=100").stderr
    assert "the stored winner stays" in said and "power of 2" in said


def test_another_files_kernel_of_the_same_name_is_pointed_out_but_a_copy_is_not(desk):
    said = []
    for name, text in [
        ("my", SCALE),
        ("copied", SCALE),
        ("other", SCALE.replace("PASSES = 1.0", "PASSES = 2.0")),
    ]:
        (desk.folder / f"{name}.py").write_text(text)
        said.append(desk.run("tune", f"{desk.folder / name}.py:scale", "n=100", "--budget", 1).stderr)
    assert ["give one a name=" in text for text in said] == [False, False, True]
    assert "copied.py:scale" in said[2]
    assert "other.py:scale" in desk.run("best", desk.scale, "n=100").stderr


def test_the_budget_counts_stored_configurations(desk):
    assert [counts(desk, "--budget", budget) for budget in (1, 2, 2, 9)] == [(1, 0), (1, 1), (0, 2), (1, 2)]


def test_a_comment_a_move_and_a_new_knob_value_keep_the_trials(desk):
    assert counts(desk) == (3, 0)
    desk.edit(KERNEL, "")
    desk.edit("    return out\n", f"    return out  # a new tensor\n\n\n{KERNEL}")
    desk.edit("    result = ", "    # One multiply for each element.\n    result = ")
    desk.scale = f"{desk.file.rename(desk.folder / 'moved.py')}:scale"
    assert counts(desk) == (0, 3)
    desk.file = desk.folder / "moved.py"
    desk.edit("[512, ", "[256, 512, ")
    assert counts(desk) == (1, 3)
    assert not desk.json("best", "scale", "n=100")["stale"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("places < n) * factor", "places < n) * factor + 0"),
        ("factor: x * factor", "factor: factor * x"),
        ("    key=", "    tolerance=1e-6,\n    key="),
    ],
    ids=["kernel", "reference", "tolerance"],
)
def test_a_change_is_measured_afresh_and_undoing_it_finds_the_old_trials(desk, old, new):
    assert counts(desk, "--budget", 1) == (1, 0)
    desk.edit(old, new)
    assert counts(desk, "--budget", 1) == (1, 0)
    desk.edit(new, old)
    assert counts(desk, "--budget", 1) == (0, 1)
    assert len({trial["kernel_version"] for trial in desk.trials("scale")}) == 2
    assert not desk.json("best", "scale", "n=100")["stale"]


def test_a_timeout_is_tried_again_only_under_a_longer_limit(desk):
    desk.edit("    out = torch", "    __import__('time').sleep(0.2)\n    out = torch")
    only = "--set", "block=512"
    assert counts(desk, *only, "--timeout", 0.1, status=1) == (1, 0)
    assert counts(desk, *only, "--timeout", 0.1, status=1) == (0, 1)
    assert counts(desk, *only) == (1, 0)


def test_failures_that_the_machine_caused_are_measured_again_on_request(desk):
    needed = desk.folder / "needed"
    desk.edit("    out = torch", f"    block == 512 or open({str(needed)!r}).close()\n    out = torch")
    only = "--set", "block=1024,2048"
    assert counts(desk, *only, status=1) == (2, 0)
    needed.touch()
    assert "--retry-failed" in desk.run("tune", desk.scale, "n=100", *only, status=1).stderr
    assert counts(desk) == (1, 2)
    assert counts(desk, "--retry-failed") == (2, 1)
    assert counts(desk, "--retry-failed") == (0, 3)


def test_a_winner_that_where_has_come_to_forbid_is_replaced(desk):
    desk.edit("    out = torch", "    __import__('time').sleep(0 if block == 512 else 0.1)\n    out = torch")
    only = "--set", "block=1024"
    desk.run("tune", desk.scale, "n=100", *only)
    desk.run("tune", desk.scale, "n=100", "--set", "block=512")
    desk.edit("    key=", "    where=lambda config, shape: config['block'] > 512,\n    key=")
    assert counts(desk, *only) == (0, 1)
    assert desk.json("best", "scale", "n=100")["config"]["block"] == 1024


def test_a_winner_that_fails_under_the_same_version_ends_the_trust_in_stored_trials(desk):
    gain = desk.folder / "gain.txt"
    gain.write_text("1")
    desk.edit("    return out", f"    return out * int(open({str(gain)!r}).read())")
    first = desk.result("tune", desk.scale, "n=3000")
    gain.write_text("2")
    printed = desk.run("tune", desk.scale, "n=3000", status=1)
    assert "the stored winner is now wrong" in printed.stderr
    assert "nothing passed" in desk.run("best", "scale", "n=3000", status=1).stderr
    gain.write_text("1")
    again = desk.result("tune", desk.scale, "n=3000")
    assert (again["best"]["kernel_version"], again["failed"]) == (first["best"]["kernel_version"], 0)
