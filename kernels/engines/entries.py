"""Between a configuration and the entries that an engine's two files hold for it."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from tiletune.autotune.engines.engine import FileEntry
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_TEXT
from tiletune.autotune.values.mappings import Config
from tiletune.kernels.engines.schema import TILE

_TRITONS_OWN = {"num_warps": 4, "num_stages": 3}
_NO_DOWN = {**{f"down_{knob}": None for knob in (*TILE, "other_keys")}, "down_USE_TMA": False}


def main_entry(config: Mapping[str, Any]) -> FileEntry:
    """Without USE_TMA, of which each engine has its own idea."""
    return {knob: config[knob] for knob in ("BLOCK_SIZE_M", *TILE)} | json.loads(config["other_keys"] or "{}")


def down_entry(config: Mapping[str, Any]) -> FileEntry:
    tile = {knob: config[f"down_{knob}"] or config[knob] for knob in TILE}
    return {"BLOCK_SIZE_M": config["BLOCK_SIZE_M"], **tile} | json.loads(config["down_other_keys"] or "{}")


def config_of(main: Any, down: Any, *, usual_tma: bool, ignored: Collection[str] = ()) -> Config:
    """Raises InputError where an entry is nothing that could be launched. `down` may be None."""
    first = _knobs(main, usual_tma, ignored)
    if down is None:
        return Config(first | _NO_DOWN)
    second = _knobs(down | {"BLOCK_SIZE_M": 1} if isinstance(down, dict) else down, False, ignored)
    del second["BLOCK_SIZE_M"]
    if all(first[knob] == second[knob] for knob in TILE):
        second |= dict.fromkeys(TILE)
    return Config(first | {f"down_{knob}": value for knob, value in second.items()})


def _knobs(entry: Any, usual_tma: bool, ignored: Collection[str]) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise InputError(f"the entry is {json.dumps(entry)[:40]}, not a JSON object")
    rest = _TRITONS_OWN | {key: value for key, value in entry.items() if key not in ignored}
    knobs = {}
    for knob in ("BLOCK_SIZE_M", *TILE):
        if knob not in rest:
            raise InputError(f"the entry has no {knob}")
        knobs[knob] = value = rest.pop(knob)
        if type(value) is not int or not 0 < value < 1 << 16:
            raise InputError(f"{knob} is {json.dumps(value)[:40]}, and must be a positive whole number")
    knobs["USE_TMA"] = bool(rest.pop("USE_TMA", usual_tma))
    others = json.dumps(rest, sort_keys=True)
    if len(others) > MAX_TEXT:
        raise InputError(f"the entry has keys that are no knobs: {others[:80]}")
    return knobs | {"other_keys": others if rest else None}
