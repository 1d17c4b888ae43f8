"""`tune` and `bench` as scripts and people meet them."""

import pytest

ANSWER = {
    *("kernel", "device", "shape", "config", "match", "tuned_shape", "distance", "latency_us", "spread"),
    *("error", "check", "stale", "simulated", "shipped", "measured_at", "environment"),
}


def test_json_has_the_keys_that_scripts_rely_on(desk, device):
    tuned = desk.json("tune", desk.scale, "n=100")
    (result,) = tuned["results"]
    assert {"shape": {"n": 100}, "measured": 3, "reused": 0}.items() <= result.items()
    assert result["best"].keys() >= ANSWER
    assert result["best"] == desk.json("best", "scale", "n=100")
    assert (result["best"]["check"], result["best"]["simulated"]) == ("reference", device.type == "cpu")
    for trial in desk.trials("scale"):
        assert trial.keys() >= {"config", "status", "latency_us", "error", "detail"}
        assert trial["run"] == tuned["run"]
    validated = desk.json("validate")
    assert validated["run"] == tuned["run"] + 1
    assert {"kernel": "scale", "shape": {"n": 100}}.items() <= validated["results"][0].items()
    assert desk.result("tune", desk.scale, "n=9", "--set", "block=100", status=1)["best"] is None


def test_the_table_names_the_winner_and_notices_stay_out_of_it(desk):
    printed = desk.run("tune", desk.scale, "n=100", "--set", "block=1024")
    assert printed.stdout.splitlines()[2].split()[:4] == ["scale", "n=100", "block=1024", "num_warps=4"]
    assert "1 configuration measured and 0 reused" in printed.stdout
    assert "Triton" in printed.stderr
    assert "Triton" not in printed.stdout


def test_the_command_that_best_suggests_works_for_a_kernel_known_only_to_the_database(desk):
    desk.run("tune", desk.scale, "n=1", "--budget", 1)
    suggestion = desk.run("best", "scale", "n=100", status=1).stderr.partition("run: tiletune ")[2]
    assert desk.result(*suggestion.split())["shape"] == {"n": 100}
    assert "did you mean 'scale'" in desk.run("tune", "scael", "n=1", status=2).stderr


def test_bench_times_the_winner_the_default_and_the_reference_and_crowns_nothing(desk):
    desk.run("tune", desk.scale, "n=100", "--set", "block=2048")
    result = desk.result("bench")
    assert (result["match"], result["shape"], list(result["baselines"])) == (
        "exact",
        {"n": 100},
        ["reference"],
    )
    assert (result["winner"]["config"]["block"], result["default"]["config"]["block"]) == (2048, 512)
    assert min(result[role]["latency_us"] for role in ("winner", "default")) > 0
    assert "nearest winner" in desk.run("bench", "scale", "n=200").stdout
    assert desk.json("best", "scale", "n=200")["match"] == "nearest"
    assert desk.json("best", "scale", "n=100")["config"]["block"] == 2048


def test_bench_gives_no_time_for_a_wrong_result(desk):
    desk.edit("factor: x * factor", "factor: x + factor")
    assert "default: wrong: output:" in desk.run("bench", desk.scale, "n=100", status=1).stdout
    assert "nothing to time" in desk.run("bench", status=1).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("groupd_gemm n=1", "did you mean 'grouped_gemm'"),
        ("{file}:scal n=1", "did you mean 'scale'"),
        ("{file} n=1", "name your own as file.py:name"),
        (":scale n=1", "file.py:name or module:name"),
        ("{folder}/absent.py:scale n=1", "absent.py: no such file"),
        ("absent_module:scale n=1", "No module named 'absent_module'"),
        ("{file}:scale", "scale needs n"),
        ("{file}:scale nn=1", "did you mean 'n'"),
        ("{file}:scale 100", "expected FIELD=VALUE"),
        ("{file}:scale n=-1", "n cannot be negative"),
        ("{file}:scale n=1 --set blok=4", "did you mean 'block'"),
        ("{file}:scale n=1 --set block=big", "block takes values such as 512"),
        ("{file}:scale n=1 --strategy guide", "did you mean 'guided'"),
        ("{file}:scale n=9000000000000000000", "too large for the device"),
        ("gemm m=4000000 n=4000000 k=64", "too large for the device"),
        ("gemm m=4 n=4 k=4 dtype=f17", "dtype must be one of bf16, f16, f32"),
        ("gemm m=4 n=4 k=-4 --dry-run", "got -4"),
        ("{file}:scale nn=1 --dry-run", "did you mean 'n'"),
        ("--suite quik", "did you mean 'quick'"),
        ("", "give either KERNEL"),
        ("{file}:scale n=1 --db {file}", "not a database"),
        ("{file}:scale n=1 --db {folder}", "is a folder"),
        ("{file}:scale n=1 --db {folder}/absent/a.db", "does not exist"),
    ],
)
def test_bad_input_is_status_2_and_one_message_with_its_cause(desk, words, cause):
    source = desk.file.read_text()
    printed = desk.run("tune", *words.format(file=desk.file, folder=desk.folder).split(), "--json", status=2)
    *notices, message = printed.stderr.splitlines()
    assert message.startswith("error: ")
    assert cause in message
    assert all("Triton" in notice for notice in notices)
    assert (printed.stdout, desk.file.read_text()) == ("", source)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("PASSES = = 1", "SyntaxError: invalid syntax (my.py, line 8)"),
        ("raise SystemExit", 'under `if __name__ == "__main__":`'),
        ("__import__('os').abort()", "could not be loaded: the worker was killed by SIGABRT"),
    ],
)
def test_a_file_that_cannot_be_imported_is_named_with_the_cause(desk, line, cause):
    desk.edit("PASSES = 1.0", line)
    message = desk.run("tune", desk.scale, "n=1", status=2).stderr
    assert str(desk.file) in message
    assert cause in message


def test_a_dry_run_prints_numbers_as_numbers(desk):
    grouped = desk.run("tune", "grouped_gemm", "ms=3,5", "n=16", "k=32", "bias=true", "--dry-run").stdout
    assert grouped == '{"kernel": "grouped_gemm", "ms": [3, 5], "n": 16, "k": 32, "bias": true}\n'
    assert desk.run("tune", desk.scale, "n=100", "--dry-run").stdout.endswith('"n": 100}\n')


def test_a_dry_run_names_the_line_of_an_unknown_kernel(desk):
    suite = desk.folder / "suite.csv"
    suite.write_text("kernel,m,n,k\ngemm,1,2,3\ngem,1,2,3\n")
    message = desk.run("tune", "--suite", suite, "--dry-run", status=2).stderr
    assert "line 3" in message
    assert "did you mean 'gemm'" in message


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("kernels", 0, "grouped_gemm"),
        ("bench", 1, "there is no database at"),
        ("validate --json", 1, '"results": []'),
        ("validate gem", 2, "did you mean 'gemm'"),
        ("runs 1 --cancel", 2, "there is no database at"),
    ],
)
def test_a_command_with_nothing_to_store_creates_no_database(desk, words, status, said):
    printed = desk.run(*words.split(), status=status)
    assert said in printed.stdout + printed.stderr
    assert not desk.db.exists()
