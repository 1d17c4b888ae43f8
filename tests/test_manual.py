"""The manual is true: its examples run, its links lead somewhere, and its variables are the source's.

Each page starts in the folder that the tutorial leaves, with no GPU. A block's first line says what it is:

- `python` is run. A comment after a `print` is the line that it prints.
- `console` is typed. The lines under a command must come in that order, among any others. `…` is any text,
  and `# exits with 1` gives another status than 0.
- `sh` needs a GPU, an engine, a server or an install, so it is only held against the real command line.
- `file=NAME`, after the language, saves the block for a later command.
"""

import ast
import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer

from support.cli import ROOT
from support.manual import PAGES, Reader, assert_prints, blocks, commands, prose
from support.tiny_models import tiny_config
from tiletune.autotune.cli import app
from tiletune.autotune.workers.pool import WorkerPool

DOCS = ROOT / "docs"
TUTORIAL, PERFORMANCE = DOCS / "tutorial.md", DOCS / "performance.md"
SOURCES = [
    path
    for part in ("autotune", "kernels", "migrations", "service", "src")
    for path in (ROOT / part).rglob("*.py")
]
SETTINGS = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "*",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "tiletune.pytest_plugin",
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "hidden_act": "silu",
    "num_hidden_layers": 48,
}


def pages_with(*languages):
    return [page for page in PAGES if any(block.language in languages for block in blocks(page))]


def name_of(page):
    return page.name


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory):
    """A reader who has followed it, and a copy of the folder as it then was."""
    home, scratch = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("scratch")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for name, value in {**SETTINGS, "XDG_DATA_HOME": str(home / "data")}.items():
            patch.setenv(name, value)
        with WorkerPool() as pool:
            reader = Reader(pool, scratch / "output")
            try:
                reader.follow(TUTORIAL)
                yield reader, shutil.copytree(home, scratch / "copy")
            finally:
                reader.close()


@pytest.fixture
def reader(after_the_tutorial):
    reader, copy = after_the_tutorial
    for path in Path.cwd().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(copy, ".", dirs_exist_ok=True)
    Path("Qwen3-30B-A3B").mkdir()
    Path("Qwen3-30B-A3B/config.json").write_text(json.dumps(QWEN3_30B))
    return reader


@pytest.mark.parametrize(
    "page", sorted({*pages_with("python", "console")} - {TUTORIAL, PERFORMANCE}), ids=name_of
)
def test_the_examples_run_and_print_what_is_shown(reader, page):
    if "my-model/" in page.read_text():
        from transformers import AutoModelForCausalLM

        AutoModelForCausalLM.from_config(tiny_config("qwen3_moe")).save_pretrained("my-model")
    reader.follow(page)


def test_output_that_differs_from_the_manuals_is_caught():
    output = "shape  µs\nn=8    12.5  simulated\n2 same"
    assert_prints(["n=8 3.1 simulated", "", "… same"], output)
    for shown in (["3 same"], ["2 same", "shape µs"], ["n=8 3.1 real"], ["same"]):
        with pytest.raises(AssertionError):
            assert_prints(shown, output)


@pytest.fixture(scope="module")
def command_line():
    return typer.main.get_command(app.build(list(app.COMMANDS))).commands


@pytest.mark.parametrize("page", sorted({*pages_with("sh"), PERFORMANCE}), ids=name_of)
def test_commands_that_cannot_run_here_are_well_formed(reader, command_line, page):
    languages = ("sh", "console") if page == PERFORMANCE else ("sh",)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for command in (c for block in blocks(page) if block.language in languages for c in commands(block)):
        program, *words = command.words[: command.words.index(">")] if ">" in command.words else command.words
        if program == "tiletune":
            given = command_line[words[0]].make_context(words[0], words[1:]).params
            is_local = not any(given.get(option) for option in ("engine", "ray", "db", "model"))
            if words[0] == "tune" and is_local and "." not in (given["suite"] or ""):
                status, output = reader.tiletune([*words, "--dry-run"])
                assert status == 0, output
        elif program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, capture_output=True, check=True)
        elif program == "pip":
            assert set(re.findall(r"\w+", words[-1])) <= set(extras), command.line


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_options_and_files_that_a_page_names_exist(command_line, page):
    def options(command):
        return {
            "--help",
            *(name for option in command.params for name in option.opts + option.secondary_opts),
        }

    for span in re.findall(r"`([^`]+)`", prose(page)):
        first, *rest = span.removeprefix("tiletune ").split()
        assert first in command_line or not span.startswith("tiletune "), span
        if first in command_line:
            assert {word for word in rest if word.startswith("--")} <= options(command_line[first]), span
        elif first.startswith("--") and not first.startswith(("--tiletune", "--moe")) and page != PERFORMANCE:
            assert any(first in options(command) for command in command_line.values()), span
    for path in re.findall(
        r"(?<![\w/.])(?:autotune|benchmarks|kernels|tests|\.ci)/[\w/.]*\w", page.read_text()
    ):
        assert (ROOT / path).exists(), path


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page_and_the_source_to_no_other():
    pages = {f"docs/{page.name}" for page in PAGES[1:]}
    named = [set(re.findall(r"docs/[\w-]+\.md", path.read_text())) for path in (PAGES[0], *SOURCES)]
    assert named[0] == pages == set().union(*named)


def variables_in(source):
    """Those that are named where the environment is used, and any of ours or an engine's."""
    direct = re.findall(r"""(?:environ(?:\.\w+\(|\[)|getenv\(|envvar=)["'](\w+)""", source)
    texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return {*direct, *(text for text in texts if re.fullmatch(r"(TILETUNE|VLLM|SGLANG)_[A-Z_]+", str(text)))}


def test_the_table_of_variables_has_those_that_the_source_reads():
    sources = (
        text
        for path in SOURCES
        if re.search("environ|getenv|envvar|TILETUNE_|VLLM_|SGLANG_", text := path.read_text())
    )
    read = set().union(*map(variables_in, sources))
    set_for_our_own_children = {
        "PYTHONPATH",
        "TILETUNE_RUN_REPORT",
        "TILETUNE_RUN_STRICT",
        "TILETUNE_RUN_VALIDATE",
    }
    read_through_a_library = {"TRITON_PRINT_AUTOTUNING", "XDG_DATA_HOME"}
    first_cells = re.findall(r"^\| (`.*?) \|", (DOCS / "environment.md").read_text(), re.M)
    assert (
        set(re.findall(r"\w+", " ".join(first_cells)))
        == read - set_for_our_own_children | read_through_a_library
    )
