"""The `tiletune` program. Each command is the function `command` of a module in this folder."""

import gc
import importlib
import sys
from typing import Annotated

import typer

from tiletune.autotune.cli.output import notice
from tiletune.autotune.cli.streams import guarded_streams
from tiletune.autotune.values.errors import TiletuneError

COMMANDS = {
    "tune": "tune",
    "best": "best",
    "trials": "trials",
    "validate": "validate",
    "diff": "diff",
    "audit": "audit",
    "bench": "bench",
    "replay": "replay",
    "serve": "serve",
    "worker": "worker",
    "kernels": "kernels",
    "runs": "runs",
    "export": "export",
    "import": "import_",
    "backup": "backup",
    "prune": "prune",
    "run": "run",
}
# At Python's own threshold, a fifth of a large import goes on walking records that are all alive.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tiletune {version('tiletune')}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tune Triton kernels, keep what was seen to be right, and serve the fastest."""


def build(names: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_program)
    for name in names:
        module = importlib.import_module(f"tiletune.autotune.cli.{COMMANDS[name]}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


@guarded_streams()
def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Only the command asked for is imported: the others' libraries would triple the start-up time.
    asked = [name for name in sys.argv[1:2] if name in COMMANDS]
    try:
        build(asked or list(COMMANDS))(prog_name="tiletune")
    except TiletuneError as error:
        notice(f"error: {error}")
        sys.exit(2)
    except MemoryError:
        notice("error: out of memory")
        sys.exit(2)
    except KeyboardInterrupt:  # while the command is imported; later, Typer does the same
        sys.exit(130)
