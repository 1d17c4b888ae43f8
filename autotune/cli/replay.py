"""`tiletune replay`."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from tiletune.autotune.cli.options import AsJson
from tiletune.autotune.cli.output import print_json, print_line
from tiletune.autotune.search.recorded import read_space
from tiletune.autotune.search.replay import replay
from tiletune.autotune.search.strategies import STRATEGIES
from tiletune.autotune.values.errors import InputError


def command(
    file: Annotated[Path, typer.Argument(help="CSV, plain or gzipped: a column for each knob, then ms.")],
    budget: Annotated[int, typer.Option(min=1, help="Configurations tried for each seed.")],
    seeds: Annotated[int, typer.Option(min=1, max=10_000, help="Searches to average over.")] = 20,
    strategy: Annotated[str, typer.Option(help=f"One of {', '.join(STRATEGIES)}.")] = "guided",
    prior: Annotated[
        list[Path] | None, typer.Option(help="The same kernel's record from another device or shape.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a search strategy on a recorded space, with no GPU."""
    space = read_space(file)
    priors = [read_space(path) for path in prior or ()]
    for path, known in zip(prior or (), priors, strict=True):
        if space.keys().isdisjoint(known):
            raise InputError(
                f"the prior {path} shares no configuration with {file}: "
                f"its first row is {next(iter(known))}, against {next(iter(space))}"
            )
    scores = [replay(space, strategy, budget, seed, priors) for seed in range(seeds)]
    score, trials = statistics.fmean(scores), min(budget, len(space))
    if as_json:
        facts = {"strategy": strategy, "trials": trials, "configurations": len(space)}
        print_json({"score": score, "scores": scores, **facts})
    else:
        print_line(f"{strategy}: {trials} trials of {len(space)} configurations, {seeds} seeds")
        print_line(f"optimum ÷ best found: {score:.3f} (worst seed {min(scores):.3f})")
