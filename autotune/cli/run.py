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
from tiletune.autotune.dropin import reporting, startup
from tiletune.autotune.dropin.reporting import Heading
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
    validate: Annotated[
        bool, typer.Option("--validate", help="Hold each stored winner to a new vote, and fail if one loses.")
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
    switches = {
        reporting.STRICT_VARIABLE: strict,
        reporting.VALIDATE_VARIABLE: validate,
        reporting.RETUNE_VARIABLE: retune,
    }
    changes |= {variable: "1" for variable, is_given in switches.items() if is_given}
    program = [sys.executable, script, *(args or ())]
    if strict or validate:
        status, report = _run_and_wait(program, os.environ | changes)
        is_sound = _say_report(report, validate)
        raise typer.Exit(status or int(not is_sound))
    # Becoming the program leaves its signals, streams and exit status exactly as they would be.
    os.execve(sys.executable, program, os.environ | changes)


def _run_and_wait(program: list[str], environment: dict[str, str]) -> tuple[int, list[str]]:
    """Its exit status as a shell would give it, and the lines that its processes reported."""
    with tempfile.TemporaryDirectory(prefix="tiletune-run-") as folder:
        (report := Path(folder) / "report").touch()
        environment = environment | {reporting.REPORT_VARIABLE: str(report)}
        child = subprocess.Popen(program, env=environment, close_fds=False)
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        while (status := child.poll()) is None:
            # What the terminal sends, with no sender, reaches the program by itself.
            if (caught := signal.sigtimedwait(_PASSED_ON, 0.05)) and caught.si_pid:
                child.send_signal(caught.si_signo)
        lines = list(dict.fromkeys(report.read_text(encoding="utf-8").splitlines()))
    return 128 - status if status < 0 else status, lines


def _say_report(lines: list[str], validate: bool) -> bool:
    """Whether all is well."""
    for line in lines:
        notice(line)
    headings = {line.partition(":")[0] for line in lines}
    if validate and headings <= {Heading.FAILED}:
        notice("nothing was validated: the program reached no stored winner. Is this the right database?")
        return False
    return headings.isdisjoint({Heading.FAILED, Heading.BROKEN})
