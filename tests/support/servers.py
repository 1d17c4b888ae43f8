"""Real `tiletune serve` and `tiletune worker` processes, on loopback."""

import contextlib
import re
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from support.cli import COMMAND, environment

PATIENCE_S = 180


def until(probe, what="the condition", limit_s=PATIENCE_S):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + limit_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def have_ended(processes):
    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


class Program:
    """A command that runs until it is stopped. Its output must hold no traceback."""

    def __init__(self, *args, **env):
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, args)], stdout=self._log, stderr=self._log, env=environment(**env)
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        self.process.terminate()
        self.process.wait(PATIENCE_S)
        with self._log:
            print(self.log)
            assert kind or "Traceback" not in self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def says(self, pattern):
        def said():
            alive = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or alive, self.log
            return match

        return until(said, pattern)

    def children(self, recursive=False):
        return psutil.Process(self.process.pid).children(recursive)


class Service(Program):
    def __init__(self, database, *args, **env):
        super().__init__("serve", "--port", 0, "--db", database, *args, **env)
        self.url = self.says(r"at (http://\S+)\n")[1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S)
        self.get, self.post = self.http.get, self.http.post

    def __exit__(self, *exception):
        self.http.close()
        super().__exit__(*exception)

    def start(self, **body):
        response = self.post("/v1/runs", json=body)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def run(self, run_id, when=lambda run: run["state"] not in ("queued", "running")):
        """The run, once `when` holds for it: by default, once it has ended."""
        return until(lambda: when(run := self.get(f"/v1/runs/{run_id}").json()) and run, f"run {run_id}")

    def trials(self, **filters):
        return self.get("/v1/trials", params={"limit": 1000, **filters}).json()["items"]


def refusal(response, status):
    """The message of an error, which must have the one shape."""
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    assert response.json()["error"]["code"]
    return response.json()["error"]["message"]
