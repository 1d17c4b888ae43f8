"""The winners that come with the package: exports in `kernels/<family>/winners/`."""

import functools
import json
import os
from dataclasses import replace

from tiletune.autotune.lookup.index import EvidenceIndex
from tiletune.autotune.values import catalog


def is_wanted() -> bool:
    return os.environ.get("TILETUNE_SHIPPED", "").strip().lower() not in ("0", "false", "no", "off")


@functools.cache
def load() -> EvidenceIndex:
    from tiletune.autotune.exchange.winners_file import load_winners

    index = EvidenceIndex()
    folders = (family / "winners" for family in catalog.families())
    files = [file for folder in folders if folder.is_dir() for file in folder.iterdir()]
    for file in sorted((file for file in files if file.name.endswith(".json")), key=lambda f: f.name):
        kernels, devices, shapes = load_winners(json.loads(file.read_bytes()))
        marked = (replace(s, winners=tuple(replace(w, shipped=True) for w in s.winners)) for s in shapes)
        index.update(kernels, devices, marked)
    return index
