"""A `tiletune serve` on a free port of loopback, for as long as a benchmark needs it."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TILETUNE = [sys.executable, "-m", "tiletune"]


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    def peak_mb(self) -> float:
        return (
            int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) * 1024 / 1e6
        )


@contextlib.contextmanager
def serving(database: Path, *options: str) -> Iterator[Server]:
    command = [*TILETUNE, "serve", "--port", "0", "--db", str(database), *options]
    environment = {name: value for name, value in os.environ.items() if name != "TILETUNE_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            lines = process.stderr or []
            yield Server(process.pid, int(next(ln for ln in lines if "serving" in ln).rpartition(":")[2]))
        finally:
            process.terminate()
            process.communicate()
