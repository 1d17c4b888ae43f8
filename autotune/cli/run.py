"""`tiletune run`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tiletune.autotune.cli.options import Database
from tiletune.autotune.dropin import startup
from tiletune.autotune.values.errors import InputError

CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python program, or -m and a module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS...]", help="The program's own.")] = None,
    db: Database = None,
) -> None:
    """Run a Python program, unedited, with tiletune in the place of Triton's autotuner."""
    if script not in ("-m", "-c") and not Path(script).exists():
        raise InputError(f"there is no {'option' if script.startswith('-') else 'script'} {script}")
    folders = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH", "")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if db:
        # The program may change its folder.
        changes["TILETUNE_DB"] = db if "://" in db else str(Path(db).expanduser().absolute())
    # Becoming the program leaves its signals, streams and exit status exactly as they would be.
    os.execve(sys.executable, [sys.executable, script, *(args or ())], os.environ | changes)
