"""`tiletune run`."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tiletune.autotune.cli.options import Database
from tiletune.autotune.cli.output import notice
from tiletune.autotune.dropin import startup
from tiletune.autotune.dropin.strict import FINDINGS_VARIABLE, RETUNE_VARIABLE
from tiletune.autotune.values.errors import InputError

CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python program, or -m and a module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS...]", help="The program's own.")] = None,
    db: Database = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a configuration is outvoted, or no majority agrees.")
    ] = False,
    retune: Annotated[
        bool, typer.Option("--retune", help="Vote and time again, with those on record as failing too.")
    ] = False,
) -> None:
    """Run a Python program, unedited, with tiletune in the place of Triton's autotuner."""
    if script not in ("-m", "-c") and not Path(script).exists():
        raise InputError(f"there is no {'option' if script.startswith('-') else 'script'} {script}")
    folders = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH", "")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if db:
        # The program may change its folder.
        changes["TILETUNE_DB"] = db if "://" in db else str(Path(db).expanduser().absolute())
    if retune:
        changes[RETUNE_VARIABLE] = "1"
    program = [sys.executable, script, *(args or ())]
    if strict:
        raise typer.Exit(_run_strictly(program, os.environ | changes))
    # Becoming the program leaves its signals, streams and exit status exactly as they would be.
    os.execve(sys.executable, program, os.environ | changes)


def _run_strictly(program: list[str], environment: dict[str, str]) -> int:
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", prefix="tiletune-strict-") as file:
        child = subprocess.Popen(program, env=environment | {FINDINGS_VARIABLE: file.name}, close_fds=False)
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        while (status := child.poll()) is None:
            # What the terminal sends, with no sender, reaches the program by itself.
            if (caught := signal.sigtimedwait(_PASSED_ON, 0.05)) and caught.si_pid:
                child.send_signal(caught.si_signo)
        findings = dict.fromkeys(file.read().splitlines())
    for finding in findings:
        notice(f"failed: {finding}")
    return 128 - status if status < 0 else status or int(bool(findings))
