"""How close the guided search's pick is to the best of an exhaustive sweep over a wider space.

    python benchmarks/pick.py DATABASE mid largek --set split_k=1,2,3,4,5,6,8,12 --set band=4,8,16

The names are shapes of the moe suite; other options go to the sweep. A shape that the database lacks is tuned
first. The sweep works on a copy, and its finals time the pick beside its own fastest, in the same rounds.
"""

import argparse
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from tuning import tune

from tiletune.autotune.store.store import Store
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Phase


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", type=Path)
    parser.add_argument("names", nargs="+")
    given, widening = parser.parse_known_args()
    suite = [entry for entry in read_suite("moe") if entry.name in given.names]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "copy.db"
        guided = tune(suite, given.database)
        with closing(sqlite3.connect(given.database)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        swept = tune(suite, copy, "--strategy", "exhaustive", *widening)
        with Store.open(copy, read_only=True) as store:
            finals = [i for i in store.trials(run=swept["run"]).items if i.trial.phase is Phase.FINAL]
    for picked, all_of in zip(guided["results"], swept["results"], strict=True):
        raced = (i for i in finals if i.trial.ok and i.study.shape == Shape(picked["shape"]))
        latencies = {i.trial.config: i.trial.latency_us or 0.0 for i in raced}
        pick_us, best = latencies[Config(picked["best"]["config"])], min(latencies, key=latencies.__getitem__)
        print(
            f"{picked['name']}: the pick of {picked['measured'] + picked['reused']} takes {pick_us:.2f} µs, "
            f"{pick_us / latencies[best] - 1:.1%} more than the best of "
            f"{all_of['measured'] + all_of['reused']}, {best}"
        )


if __name__ == "__main__":
    main()
