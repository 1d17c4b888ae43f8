import pytest
import torch

from tiletune.autotune.measure.timing import Stopwatch, summarise


def test_a_timing_is_the_mean_of_the_middle_half_with_its_interquartile_spread():
    timing = summarise([1.0, 9.5, 500.0, 9.5, 11.0], "graph")
    assert (timing.latency_us, timing.spread) == (10.0, 0.15)
    assert [summarise([7.0, 9.0, 500.0][:count], "graph").latency_us for count in (1, 2, 3)] == [7, 8, 9]


def test_one_replay_on_the_next_step_of_the_timer_barely_moves_a_timing():
    low, high = (summarise([6.5] * count + [6.72] * (61 - count), "graph").latency_us for count in (31, 30))
    assert 1 < high / low < 1.002


@pytest.mark.gpu
def test_a_call_that_cannot_be_captured_is_timed_with_events_and_spoils_nothing(device):
    stopwatch, x = Stopwatch(device), torch.ones(1024, device=device)
    calls = [lambda: x.sum().item(), torch.cuda.synchronize, torch._C._cuda_synchronize, lambda: x + 1]
    timers = [stopwatch.screen(stopwatch.prepare(call)).timer for call in calls]
    assert timers == ["events", "events", "events", "graph"]
    assert torch.randn(8, device=device).isfinite().all()


@pytest.mark.gpu
def test_a_short_call_is_timed_at_many_addresses_and_a_long_one_is_not(device):
    stopwatch = Stopwatch(device)

    def places_used(cycles):
        counters = []

        def elsewhere():
            counters.append(counter := torch.zeros(1, device=device))
            return {"call": stopwatch.prepare(lambda: (counter.add_(1), torch.cuda._sleep(cycles)))}

        stopwatch.race(elsewhere(), elsewhere)
        return sum(counter.item() > 2 for counter in counters)  # preparing and warming add two

    assert (places_used(0), places_used(400_000)) == (13, 1)


@pytest.mark.gpu
def test_every_replay_starts_from_fresh_inputs(device):
    stopwatch, x, most = Stopwatch(device), torch.zeros(1, device=device), torch.zeros(1, device=device)
    stopwatch.race({"add": stopwatch.prepare(lambda: torch.maximum(most, x.add_(1), out=most), x.zero_)})
    assert (x.item(), most.item()) == (0, 1)
