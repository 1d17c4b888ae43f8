import random
import statistics
import subprocess
import sys

import pytest

from support.cli import environment
from support.spaces import CONFIGS, gemm_space, score, search
from tiletune.autotune.search.strategies import STRATEGIES, SearchSpace, make_strategy
from tiletune.autotune.values.errors import UnknownNameError
from tiletune.autotune.values.mappings import Config

SPACE = gemm_space(350, 768, 4096)
every_strategy = pytest.mark.parametrize("name", STRATEGIES)


def tried(name, budget, space=SPACE, **options):
    return search(make_strategy(name, SearchSpace(list(space), budget, **options)), space)


@every_strategy
def test_the_budget_is_spent_on_distinct_candidates(name):
    configs = tried(name, 37, stop_early=False)
    assert len(configs) == len(set(configs)) == 37


@every_strategy
@pytest.mark.parametrize("size", [0, 1, 20, 45])
def test_a_budget_beyond_the_space_tries_all_of_it_once(name, size):
    space = dict(list(SPACE.items())[:size])
    assert sorted(tried(name, 1000, space, stop_early=False), key=CONFIGS.index) == list(space)


@every_strategy
def test_the_default_goes_first_unless_it_is_no_candidate(name):
    assert tried(name, 1, first=[Config(block_m=7), CONFIGS[99]]) == [CONFIGS[99]]


@every_strategy
def test_stored_trials_count_against_the_budget_and_are_not_repeated(name):
    strategy = make_strategy(name, SearchSpace(CONFIGS, 30, first=CONFIGS[:1]))
    for config in CONFIGS[:20]:
        strategy.observe(config, SPACE[config])
    new = search(strategy, SPACE)
    assert len(new) == 10
    assert not set(new) & set(CONFIGS[:20])


@pytest.mark.parametrize("name", ["guided", "random"])
def test_the_seed_decides_the_search(name):
    assert tried(name, 32, seed=1) == tried(name, 32, seed=1) != tried(name, 32, seed=2)


@pytest.mark.parametrize("name", ["guided", "random"])
def test_a_search_in_which_everything_fails_ends(name):
    assert 100 <= len(tried(name, None, dict.fromkeys(CONFIGS))) <= 124


def test_knobs_may_hold_anything_or_be_absent():
    values = [None, "tma", 0.5, 3, (1, 2)]
    space = {Config(a=a, b=b): 1 + abs(b - 700) / 100 + (a != "tma") for a in values for b in range(1000)}
    space[Config(c=True)] = 50
    assert score(space, tried("guided", 100, space, stop_early=False)) > 0.9


def test_guided_beats_random():
    def mean(name):
        return statistics.mean(score(SPACE, tried(name, 56, seed=s, stop_early=False)) for s in range(5))

    assert mean("guided") > max(0.97, mean("random"))


def test_guided_stops_by_itself_soon_after_it_has_found_the_best():
    configs = tried("guided", None)
    assert len(configs) < 110
    assert score(SPACE, configs) > 0.97


def test_a_few_trials_of_a_nearby_shape_are_a_head_start():
    nearby = gemm_space(330, 768, 4000)
    gains = []
    for seed in range(4):
        prior = {c: nearby[c] for c in tried("guided", 48, nearby, seed=seed) if nearby[c]} | {
            Config(gone=1): 0.1
        }
        helped, alone = (tried("guided", 8, seed=seed, priors=priors) for priors in ([prior], []))
        gains.append(score(SPACE, helped) - score(SPACE, alone))
    assert statistics.mean(gains) > 0.1


def test_a_prior_that_is_wrong_is_overcome():
    upside_down = {config: 1 / latency for config, latency in SPACE.items() if latency}
    runs = [tried("guided", 100, seed=s, priors=[upside_down], stop_early=False) for s in range(4)]
    assert statistics.mean(score(SPACE, configs) for configs in runs) > 0.95


def test_the_cost_models_favourite_is_tried_at_once():
    assert tried("guided", 4, ranking=CONFIGS[::-1])[0] == CONFIGS[-1]


def test_shapes_of_a_suite_share_their_compiles_and_still_find_their_best():
    spaces = [gemm_space(m, n, 2048) for n in (1536, 4096) for m in (8, 128, 2048, 16384)]
    noise = random.Random(0)

    def suite(shares):
        compiled, scores = set(), []
        for seed, space in enumerate(spaces):
            problem = SearchSpace(CONFIGS, None, seed, is_compiled=compiled.__contains__ if shares else None)
            configs = search(make_strategy("guided", problem), space, 12, lambda: noise.gauss(1, 0.01))
            compiled.update(configs)
            scores.append(score(space, configs))
        return len(compiled), statistics.mean(scores)

    (fewer, quality), (more, _) = suite(shares=True), suite(shares=False)
    assert fewer < 0.9 * more
    assert quality > 0.97


def test_a_small_space_loads_no_numpy():
    program = """
import sys
from tiletune.autotune.search.strategies import Config, SearchSpace, make_strategy
assert len(make_strategy("guided", SearchSpace([Config(a=a) for a in range(12)], None)).propose(16)) == 12
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True)


def test_an_unknown_strategy_is_named():
    with pytest.raises(UnknownNameError, match="did you mean 'guided'"):
        make_strategy("guide", SearchSpace(CONFIGS, 1))
