import pytest
import torch

from tiletune.autotune.measure.timing import Stopwatch, summarise


def test_a_timing_is_the_median_with_its_interquartile_spread():
    timing = summarise([9.0, 10.0, 500.0, 10.0, 11.0], "graph")
    assert (timing.latency_us, timing.spread) == (10.0, 0.1)


@pytest.mark.gpu
def test_a_call_that_cannot_be_captured_is_timed_with_events_and_spoils_nothing(device):
    stopwatch, x = Stopwatch(device), torch.ones(1024, device=device)
    calls = [lambda: x.sum().item(), torch.cuda.synchronize, torch._C._cuda_synchronize, lambda: x + 1]
    timers = [stopwatch.screen(stopwatch.prepare(call)).timer for call in calls]
    assert timers == ["events", "events", "events", "graph"]
    assert torch.randn(8, device=device).isfinite().all()


@pytest.mark.gpu
def test_every_replay_starts_from_fresh_inputs(device):
    stopwatch, x, most = Stopwatch(device), torch.zeros(1, device=device), torch.zeros(1, device=device)
    stopwatch.race({"add": stopwatch.prepare(lambda: torch.maximum(most, x.add_(1), out=most), x.zero_)})
    assert (x.item(), most.item()) == (0, 1)
