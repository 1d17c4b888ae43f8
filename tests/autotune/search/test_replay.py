import csv
import gzip

import pytest

from support.cli import tiletune, tiletune_json
from support.spaces import KNOBS, gemm_space
from tiletune.autotune.suites.files import MAX_BYTES
from tiletune.autotune.suites.recorded_space import read_space
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config

EXPECTED = {Config(block=16, tma=True): 1.5, Config(block=32, tma=False): None}


def record(path, space):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        csv.writer(file).writerows([[*KNOBS, "ms"], *([*c.values(), ms] for c, ms in space.items())])
    return path


def read(tmp_path, data):
    data = data if isinstance(data, bytes) else data.encode()
    path = tmp_path / ("space.csv.gz" if data.startswith(b"\x1f\x8b") else "space.csv")
    path.write_bytes(data)
    return read_space(path)


@pytest.mark.parametrize(
    "text",
    [
        "block,tma,ms\n16,true,1.5\n32,false,\n",
        "\ufeffBlock;TMA;MS\r\n16;TRUE;1,5\r\n;;\r\n32;FALSE;#N/A\r\n",
        "Sweep of Monday\n\nblock\ttma\tms\n16\tTrue\t1.5\n32\tFalse\n",
        ",block,tma,ms\n0,16.0,True,1.5\n1,32.0,False,NaN\n",
        'block, tma, ms, note\n16, true, "1.5", fine\n32, false, , spills\n',
        "block,tma,ms\nrows,,-\n16,true,1.5\n32,false,\n",
        "ms,tma,block\n1.5,true,16\ninf,false,32\n",
        "block,tma,ms\n16,true,1\n16,true,2\nblock,tma,ms\n32,false,\n16,true,\n",
    ],
)
def test_a_space_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, gzip.compress(text.encode())) == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no header"),
        ("block,time\n16,1\n", "`ms` among them"),
        ("block,ms\n16,\n", "no row with a time"),
        ("block,block,ms\n1,2,3\n", "two columns named 'block'"),
        ("block,ms\n16,1\n32,fast\n", "line 3: ms must be a positive number"),
        ("block,ms\n16,0\n", "line 2: ms must be a positive number"),
        ('block,ms\n16,"1,234"\n', "line 2: ms must be"),
        ("block;ms\n16;2,5\n32;1.234\n", "line 3: ms is 1.234, but another is 2,5"),
        ("block;ms\n16;1,234\n32;2.5\n", "line 2: ms is 1,234, but another is 2.5"),
        ("block,ms\n16,1,5\n", "line 2: there are 3 cells"),
        ("block,ms\n16,1\n".encode("utf-16"), "not UTF-8"),
        (gzip.compress(b"block,ms\n16,1\n", mtime=0)[:-6], "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


@pytest.mark.parametrize("text", ["Block M;ms\n1.024;1,5\n", 'block_m,ms\n"1,024",1.5\n'])
def test_the_times_decimal_mark_tells_a_knobs_thousands_separator(tmp_path, text):
    assert read(tmp_path, text) == {Config(block_m=1024): 1.5}


def test_a_first_configuration_that_failed_is_no_row_of_units(tmp_path):
    assert Config(loads="tma") in read(tmp_path, "loads,ms\ntma,\npointers,2\n")
    assert Config(block="auto", warps=4) in read(tmp_path, "block,warps,ms\nauto,4,\n16,4,2\n")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="too large"):
        read(tmp_path, gzip.compress(bytes(MAX_BYTES + 1), 1))


def test_the_score_is_the_optimum_over_the_best_found(tmp_path):
    path = tmp_path / "space.csv"
    path.write_text("block,ms\n1,\n2,4\n3,1\n")
    options = ("replay", path, "--strategy", "exhaustive", "--budget")
    assert [tiletune_json(*options, budget)["score"] for budget in (1, 2, 9)] == [0, 0.25, 1]


def test_another_devices_record_helps(tmp_path):
    path = record(tmp_path / "here.csv.gz", gemm_space(350, 768, 4096))
    prior = record(tmp_path / "there.csv", gemm_space(350, 768, 4096, cores=108))
    options = ("replay", path, "--budget", 16, "--seeds", 4)
    assert tiletune_json(*options, "--prior", prior)["score"] > tiletune_json(*options)["score"] + 0.02


def test_another_kernels_record_is_no_prior(tmp_path):
    (tmp_path / "a.csv").write_text("block,ms\n1,1\n")
    (tmp_path / "b.csv").write_text("tile,ms\n1,1\n")
    done = tiletune("replay", "a.csv", "--budget", 1, "--prior", "b.csv", cwd=tmp_path, status=2)
    assert "shares no configuration" in done.stderr
