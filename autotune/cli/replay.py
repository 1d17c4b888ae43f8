"""`tiletune replay`."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from tiletune.autotune.cli.options import AsJson
from tiletune.autotune.cli.output import print_json, print_line
from tiletune.autotune.search.space import SearchSpace
from tiletune.autotune.search.strategies import STRATEGIES, make_strategy
from tiletune.autotune.suites.recorded_space import read_space
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config

Latencies = Mapping[Config, float | None]
_BATCH = 8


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
    """Score a search strategy on a recorded space, with no GPU.

    The score is the optimum over the best found, as a mean over the seeds. Give the nearest --prior first.

    FILE is UTF-8 CSV of up to 32 MiB and 500,000 rows. It is unpacked if its name ends in .gz.
    An ms that is empty, NaN or inf is a failure. Repeated rows give their median.
    """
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


def replay(
    space: Latencies, strategy: str, budget: int, seed: int, priors: Sequence[Latencies] = ()
) -> float:
    """The optimum over the best latency found with the whole budget; 0 where every trial failed."""
    known = [{config: ms for config, ms in prior.items() if ms is not None} for prior in priors]
    search = make_strategy(strategy, SearchSpace(list(space), budget, seed, priors=known, stop_early=False))
    found = []
    while batch := search.propose(_BATCH):
        for config in batch:
            search.observe(config, space[config])
            found.append(space[config])
    return min(filter(None, space.values())) / min(filter(None, found), default=float("inf"))
