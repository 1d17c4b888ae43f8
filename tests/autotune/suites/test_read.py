import json
import subprocess
import sys

import pytest

from support.cli import environment, tiletune_json
from tiletune.autotune.suites import files
from tiletune.autotune.suites.read import builtin_suites, read_suite, to_json_lines
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema

EXPECTED = [
    ("up", "grouped_gemm", {"ms": (2, 0, 1), "n": 64, "k": 96, "dtype": "f16", "bias": True}),
    (None, "fill_random", {"n": 1000}),
]
TABLE = 'name,kernel,ms,n,k,dtype,bias\nup,grouped_gemm,"2,0,1",64,96,f16,true\n,fill_random,,1000,,,\n'
SEMICOLONS = "name;kernel;ms;n;k;dtype;bias\nup;grouped_gemm;2,0,1;64;96;f16;true\n;fill_random;;1000;;;\n"
LINES = "".join(json.dumps({"name": name, "kernel": kernel, **f}) + "\n" for name, kernel, f in EXPECTED)


@pytest.fixture
def suite(tmp_path):
    def write_and_read(content, name="shapes.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_suite(tmp_path / name)

    return write_and_read


def rows(entries):
    return [(entry.name, entry.kernel, entry.fields) for entry in entries]


@pytest.mark.parametrize("name", builtin_suites())
def test_a_builtin_suite_has_named_distinct_shapes_of_builtin_kernels(name):
    entries = read_suite(name)
    shapes = {(entry.kernel, entry.shape(builtin_schemas()[entry.kernel])) for entry in entries}
    assert len({entry.name for entry in entries if entry.name}) == len(shapes) == len(entries)


def test_the_quick_suite_has_every_builtin_kernel():
    assert {entry.kernel for entry in read_suite("quick")} == builtin_schemas().keys() - {
        "vllm_moe",
        "sglang_moe",
    }


def test_the_unseen_and_irregular_shapes_are_in_no_other_suite():
    schema = builtin_schemas()["grouped_gemm"]
    shapes = {
        name: {schema.visible(e.shape(schema)) for e in read_suite(name) if e.kernel == schema.name}
        for name in builtin_suites()
    }
    for held_out in ("unseen", "irregular"):
        assert [name for name in shapes if shapes[name] & shapes[held_out]] == [held_out]


def test_a_suite_written_as_json_lines_reads_back_the_same(suite):
    entries = read_suite("memory")
    assert rows(suite(to_json_lines(entries), "memory.jsonl")) == rows(entries)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TABLE, id="commas"),
        pytest.param(SEMICOLONS, id="semicolons"),
        pytest.param(SEMICOLONS.replace(";", "\t"), id="tabs"),
        pytest.param("\ufeff" + TABLE.replace("\n", "\r\n"), id="byte-order mark and CRLF"),
        pytest.param(TABLE.replace("\n", "\r"), id="CR"),
        pytest.param(TABLE.upper().replace("\nUP,", "\nup,"), id="capitals"),
        pytest.param(SEMICOLONS.replace("\n", "\n;;;;;;\n\n"), id="empty rows"),
        pytest.param('Shapes, 5" wide; by kernel\nKernel\n;;\n' + SEMICOLONS, id="title"),
        pytest.param("sep=;\n" + SEMICOLONS, id="Excel's hint"),
        pytest.param("".join(f",{line},,\n" for line in TABLE.splitlines()), id="empty columns"),
        pytest.param(TABLE.replace(",", ", "), id="spaces"),
        pytest.param(TABLE.replace('"2,0,1"', "2;0;1"), id="list with semicolons"),
        pytest.param(TABLE.replace('"2,0,1"', "2 0 1"), id="list with spaces"),
        pytest.param(TABLE.replace('"2,0,1"', '"[2, 0, 1]"'), id="list in brackets"),
        pytest.param(TABLE.replace("96", "96.0"), id="from a data frame"),
        pytest.param(TABLE + TABLE.splitlines()[0], id="header again"),
        pytest.param(TABLE.replace("1000", "1.000E+03"), id="scientific, with every digit"),
        pytest.param(TABLE.replace("bias", "bias,Notes").replace("true", "true,slow"), id="remarks"),
        pytest.param(LINES, id="JSON Lines"),
        pytest.param("\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"), id="JSON Lines from Windows"),
    ],
)
def test_every_way_of_saving_a_suite_gives_the_same_shapes(suite, content):
    assert rows(suite(content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nkernel,n\n\nfill_random,-1\n", "line 5: n cannot be negative"),
        ('name,kernel,n\n"two\nlines",fill_random,1\nx,fill_random,many\n', "line 4: n must be a whole"),
        ("kernel,m,n\ngemm,1,2\n", "line 2: gemm needs k"),
        ("kernel,n,dtpye\nfill_random,1,u32\n", "line 2: .*did you mean 'dtype'"),
        ("kernel,n\n,4\n", "line 2: the row names no kernel"),
        ("kernel,n,k,ms\ngrouped_gemm,8,8,2,1\n", "line 2: column 5 .* needs quotes"),
        ('kernel,n,k,ms\ngrouped_gemm,8,8,"1,024"\n', "line 2: ms: .* 1024 for one number, or 1,24"),
        ('kernel,n,k,ms\ngrouped_gemm,8,8,"8,192"\n', r"line 2: ms: .* 8192 for one number, or \[8,192\]"),
        ("kernel,n,k,ms\ngrouped_gemm,8,8,1 024\n", "line 2: ms .* thousands separators"),
        ('{"kernel": "grouped_gemm", "ms": "3,1,024"}', "line 1: ms: the comma in 1,024"),
        ("kernel;n\nfill_random;4.000\n", "line 2: n must be a whole number, not '4.000'"),
        ("kernel;n\nfill_random;2.68E+08\n", "line 2: n must be a whole number"),
        ("kernel,n,n\nfill_random,1,2\n", "line 1: there are two columns named 'n'"),
        ("kernel,n,N\nfill_random,1,2\n", "line 2: n is given twice"),
        ("m,n,k\n1,2,3\n", "has no header"),
        ("kernel,n\n", "holds no shapes"),
        ("", "holds no shapes"),
        (b"name,kernel,n\ncaf\xe9,fill_random,1\n", "line 2: not UTF-8"),
        (TABLE.encode("utf-16"), "line 1: not UTF-8"),
        (LINES + '{"kernel": "gemm",\n', "line 3: not JSON"),
        (LINES + "[1]\n", "line 3: not a JSON object"),
        pytest.param(LINES + "[" * 100_000, "line 3: .*nested too deeply", id="deep"),
        ('{"kernel": "fill_random", "n": 1, "n": 2}', "line 1: 'n' is given twice"),
        ('{"kernel": 7}', "line 1: the row names no kernel"),
        ("GemmTunableOp_Half_NN,nn_8_8_8_ld_8_8_8\nGemmTunableOp_Half_NN,nn_8\n", "line 2: not a GEMM"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(suite, content, message):
    with pytest.raises(InputError, match=f"shapes.csv {message}"):
        suite(content)


def test_a_heading_may_be_written_as_words_and_a_name_in_any_script(suite):
    (entry,) = suite("Name,Kernel,Tokens,Q Heads,KV Heads,Head Dim\nمی\u200cرود,rope,1,4,2,8\n")
    assert (entry.name, entry.fields) == ("میرود", {"tokens": 1, "q_heads": 4, "kv_heads": 2, "head_dim": 8})


def test_a_suite_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(InputError, match="did you mean 'quick'"):
        read_suite("quik")
    with pytest.raises(InputError, match="No such file"):
        read_suite(tmp_path / "none.csv")
    with pytest.raises(InputError, match="Is a directory"):
        read_suite(tmp_path)


def test_files_past_the_limits_are_refused(suite):
    assert len(suite("kernel,n\n" + "mine,1\n" * (files.MAX_LINES - 1))) == files.MAX_LINES - 1
    with pytest.raises(InputError, match="too large"):
        suite(" " * (files.MAX_BYTES + 1))
    with pytest.raises(InputError, match="too long"):
        suite("\n" * (files.MAX_LINES + 1))


def test_rows_of_other_kernels_are_passed_on_with_files_relative_to_the_suite(suite, tmp_path):
    entries = suite("kernel,n\nScale,1\nsub/my.py:scale,2\n/opt/my.py:scale,3\nmy.package:scale,4\n")
    kernels = ["Scale", f"{tmp_path}/sub/my.py:scale", "/opt/my.py:scale", "my.package:scale"]
    assert [entry.kernel for entry in entries] == kernels
    assert entries[1].place == f"{tmp_path}/shapes.csv line 3"


def test_such_a_row_is_checked_once_its_schema_is_known(suite):
    good, bad = suite("KERNEL,ROWS,n\nmine,1,2\nmine,x,2\n")
    schema = Schema("mine", (Field("rows"), Field("N")), {}, ())
    assert good.shape(schema) == {"rows": 1, "N": 2}
    with pytest.raises(InputError, match="line 3: rows must be"):
        bad.shape(schema)


UNTUNED = """\
GemmTunableOp_BFloat16_TN,tn_4096_16_1024_ld_1024_1024_4096
GemmTunableOp_BFloat16_TN,tn_4096_16_1024_ld_1024_2048_4096
GemmTunableOp_tf32_NT,nt_30_10_20_ld_30_10_30
GemmAndBiasTunableOp_Half_TN,tn_30_10_20_ld_20_20_30
GemmStridedBatchedTunableOp_float_NN,nn_30_10_20_B_3_ld_30_20_30
GemmTunableOp_double_NN,nn_30_10_20_ld_30_20_30
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_32_16_64_ld_64_64_32_rw_0_bias_None
"""


def test_tunableop_lines_become_row_major_shapes_each_once(suite, caplog):
    assert [(entry.kernel, entry.fields) for entry in suite(UNTUNED)] == [
        ("gemm", {"m": 16, "n": 4096, "k": 1024, "dtype": "bf16", "layout": "nt"}),
        ("gemm", {"m": 10, "n": 30, "k": 20, "dtype": "f32", "layout": "tn", "tf32": True}),
        ("gemm", {"m": 10, "n": 30, "k": 20, "dtype": "f16", "layout": "nt", "bias": True}),
        ("grouped_gemm", {"ms": (10, 10, 10), "n": 30, "k": 20, "dtype": "f32", "layout": "nn"}),
    ]
    assert "left out 2 GEMMs" in caplog.text
    assert "line 6" in caplog.text


def test_a_tunableop_list_saved_again_by_a_spreadsheet_reads_the_same(suite):
    saved = "".join('"' + line.replace(",", '";"') + '"\r\n;\r\n' for line in UNTUNED.splitlines())
    assert rows(suite(saved)) == rows(suite(UNTUNED))


def test_a_title_above_a_tunableop_list_is_ignored_but_a_damaged_first_line_is_not(suite):
    assert rows(suite("GEMMs of the server,\n\noperator,sizes\n" + UNTUNED.upper())) == rows(suite(UNTUNED))
    for start in ("Title\nGemmTunableOp_Half_NN,nn_8", "Title\nGemm,nn_8_8_8", "Validator,PT_VERSION,2\nx"):
        with pytest.raises(InputError, match="line 2: not a GEMM"):
            suite(f"{start}\n{UNTUNED}")
    assert suite("name,kernel,n\nGemmTunableOp_Half_NN,fill_random,8\n")[0].kernel == "fill_random"


def linear_layers(lengths, n=4096):
    return "".join(f"GemmTunableOp_BFloat16_TN,tn_{n}_{m}_1024_ld_1024_1024_{n}\n" for m in lengths)


def test_a_gemm_at_many_lengths_becomes_a_spread_of_them_and_the_rest_stay(suite, caplog):
    entries = suite(linear_layers(range(13_000, 0, -1)) + linear_layers(range(100, 132), n=4100))
    spread = sorted(entry.fields["m"] for entry in entries if entry.fields["n"] == 4096)
    assert spread[:8] == [1, 2, 4, 5, 8, 11, 16, 22]
    assert spread[-4:] == [5792, 8192, 11_585, 13_000]
    assert [entry.fields["m"] for entry in entries if entry.fields["n"] == 4100] == list(range(100, 132))
    assert "kept 59 of 13032 shapes" in caplog.text
    assert "--all-lengths" in caplog.text


@pytest.mark.parametrize("sizes", ["64_64_{0}", "{0}_1_64", "{0}_{0}_64", "64_{0}_{0}", "{0}_64_{0}"])
def test_a_length_may_be_any_side_or_two(suite, sizes):
    lines = (f"GemmStridedBatchedTunableOp_Half_TN,tn_{sizes.format(n)}_B_2\n" for n in range(100, 301))
    lengths = [max(e.fields["n"], e.fields["k"]) for e in suite("".join(lines))]
    assert lengths == [100, 128, 181, 256, 300]


def test_all_lengths_keeps_every_line(tmp_path):
    (tmp_path / "untuned.csv").write_text(linear_layers(range(1, 13_001)))
    listed = tiletune_json("tune", "--suite", tmp_path / "untuned.csv", "--all-lengths", "--dry-run")
    assert [item["m"] for item in listed["items"]] == list(range(1, 13_001))


def test_tunableop_results_are_a_suite_too(suite):
    text = "Validator,PT_VERSION,2.11.0\nGemmTunableOp_Half_NN,nn_3_1_2,Gemm_Rocblas_21,0.01\n"
    assert suite(text)[0].fields == {"m": 1, "n": 3, "k": 2, "dtype": "f16", "layout": "nn"}


@pytest.mark.parametrize("letters", ["nn", "nt", "tn", "tt"])
def test_a_tunableop_line_means_the_operands_that_torch_makes_of_it(suite, monkeypatch, letters):
    import torch
    from torch.cuda import tunable

    leading = f"{20 if letters[0] == 't' else 30}_{10 if letters[1] == 't' else 20}_30"
    line = f"GemmTunableOp_Half_{letters.upper()},{letters}_30_10_20_ld_{leading}"
    operands = []

    class OnTheHost(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.mm:
                return operands.extend(args)
            return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "device"})

    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with OnTheHost():
        tunable._process_single_offline_gemm(line, 0)
    (a, b), fields = operands, suite(line)[0].fields
    assert (fields["m"], fields["k"], fields["n"]) == (*a.shape, b.shape[1])
    assert fields["layout"] == "".join("n" if x.is_contiguous() else "t" for x in operands)


def test_suites_need_neither_torch_nor_triton():
    program = (
        "import sys; from tiletune.autotune.suites import models, read; read.read_suite('quick');"
        "assert not {'torch', 'triton', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=environment())
