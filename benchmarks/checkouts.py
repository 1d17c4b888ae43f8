"""What same_code.py and same_speed.py share: another checkout's package, and the shipped winners' calls."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
_set_aside: dict[str, dict[str, ModuleType]] = {}  # by the folder that they came from


class Case(NamedTuple):
    """A grouped GEMM in bf16 and layout nt, with its configuration."""

    name: str
    ms: list[int]
    n: int
    k: int
    config: dict[str, Any]


def shipped_cases() -> list[Case]:
    """The `moe` suite, with the H100's winners."""
    cases = []
    for study in json.loads((ROOT / "kernels/gemm/winners/h100-moe.json").read_bytes())["studies"]:
        (winner,) = (trial for trial in study["trials"] if trial["uid"] == study["winner"])
        sizes = (study["shape"][field] for field in ("ms", "n", "k"))
        cases.append(Case(study["workload"]["name"], *sizes, winner["config"]))
    return cases


def import_from(checkout: Path) -> ModuleType:
    """That checkout's `tiletune`, which later imports then come from. Another's goes on working."""
    ours = [name for name in sys.modules if name.partition(".")[0] == "tiletune"]
    _set_aside[sys.path[0]] = {name: sys.modules.pop(name) for name in ours}
    sys.path.insert(0, str(checkout.absolute() / "src"))
    sys.modules.update(_set_aside.get(sys.path[0], {}))
    package = importlib.import_module("tiletune")
    if not Path(package.grouped_gemm.__code__.co_filename).is_relative_to(sys.path[0]):
        sys.exit(f"{checkout} is not a checkout of tiletune")
    return package
