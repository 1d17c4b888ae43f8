"""How often a validation says `same` when nothing has changed.

    python benchmarks/verdicts.py DATABASE [--runs 5]

It serves a copy of the database, and validates every winner over HTTP, in one run after another.
"""

import argparse
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from serving import serving

from tiletune import Client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    if not given.database.is_file():
        parser.error(f"there is no database at {given.database}")
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "copy.db"
        with closing(sqlite3.connect(given.database)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        with serving(copy) as server, Client(f"http://127.0.0.1:{server.port}") as client:
            for _ in range(given.runs):
                started = time.monotonic()
                run = client.wait(client.validate().id, timeout_s=600)
                if not run.results:
                    sys.exit(
                        f"run {run.id} is {run.state} with no verdict: {run.error or 'nothing is tuned'}"
                    )
                print(f"run {run.id}: {len(run.results)} winners in {time.monotonic() - started:.1f} s")
                for result in run.results:
                    verdicts[result["verdict"]] += 1
                    if result["verdict"] != "same":
                        print(f"  {result['name']}: {result['verdict']}: {result['detail']}")
    print(f"{verdicts['same']} of {verdicts.total()} verdicts are `same`")


if __name__ == "__main__":
    main()
