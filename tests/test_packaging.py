"""The package as users get it: installed outside the checkout, beside this environment's dependencies."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import ROOT, environment

SOURCES = ["src", "kernels", "autotune", "service", "migrations"]
SHAPE = ["grouped_gemm", "ms=2,1", "n=16", "k=32"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    """Every file under `folder`, through links."""
    found = set()
    for entry in folder.iterdir():
        if entry.is_file():
            found.add(Path(entry.name))
        elif entry.name != "__pycache__":
            found |= {entry.name / path for path in files(entry)}
    return found


def copy_of_the_checkout(folder):
    """A build leaves files behind, and would pack those that an earlier one left."""
    for name in SOURCES:
        ignore = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel_from_the_sdist(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    author = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[wheel_from_the_sdist, git_url])
def site(request, tmp_path_factory):
    """The folder that the package is installed in. Its source is gone."""
    source, folder = copy_of_the_checkout(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", folder, request.param(source))
    shutil.rmtree(source)
    return folder


def test_every_file_is_installed_and_under_one_name(site):
    installed = files(site / "tiletune")
    assert installed == files(ROOT / "src" / "tiletune")
    for pattern in ("versions/0001_*.py", "templates/*.html", "static/*.js", "builtin/moe.jsonl", "py.typed"):
        assert any(path.match(pattern) for path in installed), pattern
    assert {entry.name.split("-")[0] for entry in site.iterdir()} == {"tiletune", "bin"}


def test_it_tunes_and_then_answers_with_the_winner(site, tmp_path):
    options = {"cwd": tmp_path, "env": environment(PYTHONPATH=site, TILETUNE_DB="results.db")}
    where = run(sys.executable, "-c", "import tiletune; print(tiletune.__file__)", **options)
    assert Path(where.strip()).is_relative_to(site)

    program = site / "bin" / "tiletune"
    (result,) = json.loads(run(program, "tune", *SHAPE, "--budget", 2, "--json", **options))["results"]
    answer = json.loads(run(program, "best", *SHAPE, "--json", **options))
    assert (result["measured"], result["failed"]) == (2, 0)
    assert (answer["config"], answer["match"]) == (result["best"]["config"], "exact")
