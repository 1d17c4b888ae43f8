"""A large space is searched through a sample, which grows around the best."""

import random

from tiletune.autotune.declare.space import beside, sample
from tiletune.autotune.search.space import SearchSpace
from tiletune.autotune.search.strategies import STRATEGIES
from tiletune.autotune.search.widening import Widening
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.schema import Schema

SPACE = {knob: tuple(range(10)) for knob in "abcdef"}


def test_where_few_are_legal_the_sample_has_them_all_once():
    space = {knob: SPACE[knob] for knob in "abcd"}
    schema = Schema("rare", (), space, (), where=lambda config, shape: sum(config.values()) == 1)
    assert sorted(map(str, sample(schema, Shape(), space))) == sorted(
        str(Config({knob: int(knob == one) for knob in space})) for one in space
    )


def test_the_search_reaches_an_optimum_that_the_sample_lacks():
    optimum = Config(zip(SPACE, random.Random(1).choices(range(10), k=6), strict=True))
    drawn = sample(Schema("large", (), SPACE, ()), Shape(), SPACE)[:2000]
    assert optimum not in drawn
    search = Widening(
        SearchSpace(drawn, 100), STRATEGIES["guided"], lambda known: list(beside(SPACE, known[0]))
    )
    tried = []
    while batch := search.propose(8):
        tried += batch
        for config in batch:
            search.observe(config, 10 + sum((config[knob] - optimum[knob]) ** 2 for knob in SPACE))
    assert optimum in tried
    assert len(set(tried)) == len(tried) <= 100


def test_a_sweep_of_a_million_resumes_and_reuses_what_lay_outside_the_sample(desk):
    knobs = ", ".join(f'"{knob}": range(10)' for knob in "abcde")
    desk.edit('"num_warps": [4]', f'"num_warps": [1, 2, 4], {knobs}')
    desk.edit("num_warps):", "num_warps, **others):")
    counts = [desk.result("tune", desk.scale, "n=64", "--budget", budget) for budget in (12, 12, 14)]
    assert [(result["measured"], result["reused"]) for result in counts] == [(12, 0), (0, 12), (2, 12)]
