"""A user's kernel is tuned from wherever it lives, whatever it returns."""

import os

from support import norms
from support.cli import environment, tiletune, tiletune_json
from support.tuning import SCALE


def test_every_output_and_effect_of_several_launches_is_checked(desk):
    best = desk.result("tune", f"{norms.__file__}:add_norm_", "n=600")["best"]
    assert (best["kernel"], best["shape"]) == ("add_norm", {"n": 600, "eps": 1e-5})
    assert best["config"]["spoiled"] == "nothing"
    reasons = {t["config"]["spoiled"]: t["detail"].partition(":")[0] for t in desk.trials("add_norm")}
    assert reasons == {"effect": "residual", "second_output": "output 1", "nothing": ""}


def test_a_kernel_comes_from_a_file_a_module_or_an_entry_point(tmp_path):
    site, home = tmp_path / "site-packages", tmp_path / "home"
    files = {
        home / "loose.py": SCALE.replace("def scale", "def in_file"),
        home / "ops/__init__.py": "",
        home / "ops/settings.py": "PASSES = 1.0",
        home / "ops/scaling.py": SCALE.replace("def scale", "def in_module").replace(
            "PASSES = 1.0", "from .settings import PASSES"
        ),
        home / "suite.csv": "kernel,n\nloose.py:in_file,10\nops.scaling:in_module,10\ninstalled,10\n",
        site / "acme/__init__.py": SCALE.replace("def scale", "def installed"),
        site / "acme-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n",
        site / "acme-1.0.dist-info/entry_points.txt": "[tiletune.kernels]\ninstalled = acme:installed\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    path = os.pathsep.join([environment()["PYTHONPATH"], str(site)])
    there = {"cwd": home, "PYTHONPATH": path, "TILETUNE_DB": tmp_path / "a.db"}
    assert "see acme:installed" in tiletune("kernels", **there).stdout
    results = tiletune_json("tune", "--suite", "suite.csv", "--budget", 1, **there)["results"]
    assert [result["best"]["kernel"] for result in results] == ["in_file", "in_module", "installed"]
