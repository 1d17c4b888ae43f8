"""Schemathesis, seeded, against a real server."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.databases import database_url, store  # noqa: F401
from support.served import tune_scale
from support.servers import Service

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


@pytest.mark.usefixtures("database_url")
def test_no_request_gets_a_5xx_or_a_reply_unlike_its_schema(store, tmp_path):  # noqa: F811
    tune_scale(store)
    options = ["--checks", CHECKS, "--seed", "1", "--max-examples", "10", "--generation-database", "none"]
    options += ["--phases", "examples,fuzzing", "--suppress-health-check", "all"]
    with Service(store.url, "--no-worker") as service:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json"]
        done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert service.get("/v1/runs").json()["items"], "the examples should have started a run"
