"""Stands in for `python`, and imports torch only once: each line of input is a program to run in a fork."""

import gc
import json
import os
import runpy
import sys
import warnings
from pathlib import Path

import tiletune


def become(words, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    with Path(output).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    warnings.filterwarnings("error", "tiletune")
    sys.path.insert(0, str(Path.cwd()))
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    gc.disable()
    for name in tiletune.__all__:
        getattr(tiletune, name)
    import torch._dynamo  # noqa: F401  (a torch operator's first call imports it)

    gc.freeze()  # or each fork would walk all of torch as it ends
    gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            become(**json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
