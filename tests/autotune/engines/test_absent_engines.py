import pytest

from support.cli import ROOT, tiletune
from support.engines import write_model
from tiletune.autotune.values.errors import KernelError
from tiletune.kernels.engines.installed import Package


def test_a_missing_engine_is_one_message(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['vllm'] = None")
    words = "--model", write_model(tmp_path), "--engine", "vllm", "--db", tmp_path / "results.db"
    done = tiletune("tune", *words, status=2, PYTHONPATH=f"{tmp_path}:{ROOT / 'src'}")
    assert done.stderr.startswith("error: vLLM is not installed here") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("path", "source", "message"),
    [
        (
            "gone",
            "",
            "has moved what tiletune calls: there is no module engine_gone.gone.*tested with Engine 1.0",
        ),
        ("renamed", "", "has moved what tiletune calls: engine_renamed.renamed has no invoke"),
        ("changed", "def invoke(A, B, scales): ...", "invoke takes other arguments: .*'scales'"),
        ("needy", "import no_such_library", "cannot be imported: .*no_such_library"),
    ],
)
def test_internals_that_have_moved_are_named(tmp_path, monkeypatch, path, source, message):
    (package := tmp_path / f"engine_{path}").mkdir()
    (package / ("__init__.py" if path == "gone" else f"{path}.py")).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KernelError, match=message):
        Package(package.name, "Engine", "1.0").module(path, {"invoke": "A B"})
