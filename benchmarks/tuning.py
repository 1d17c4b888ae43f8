"""A `tiletune tune` over a list of shapes, in a process of its own."""

import json
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from serving import TILETUNE

from tiletune.autotune.suites.read import Entry, to_json_lines


def tune(entries: Iterable[Entry], db: Path, *options: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (suite := Path(folder) / "suite.jsonl").write_text(to_json_lines(entries))
        command = [*TILETUNE, "tune", "--suite", str(suite), "--db", str(db), "--json", *options]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
