"""Runs the command line as a user does: in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tiletune"]


def environment(**changes):
    """This process's environment, with the checkout on the path. None removes a variable."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, "COLUMNS": "200", **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def tiletune(*args, status=0, cwd=None, **env):
    done = subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, cwd=cwd, env=environment(**env)
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def tiletune_json(*args, **options):
    return json.loads(tiletune(*args, "--json", **options).stdout)
