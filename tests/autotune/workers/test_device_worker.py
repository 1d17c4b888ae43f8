"""Several cards, and several users of one. Copies of a real worker stand for the cards."""

import copy
import dataclasses
import fcntl
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest


@pytest.fixture
def cards(pool, monkeypatch):
    """Two of one model, and one of another."""
    workers = [copy.copy(pool.workers[0]) for _ in range(3)]
    workers[2].device = dataclasses.replace(workers[2].device, name="another model")
    for worker in workers:
        worker.trial = mock.Mock(wraps=worker.trial)
    monkeypatch.setattr(pool, "workers", workers)
    return workers


def test_a_sweep_uses_every_card_and_keeps_their_models_apart(desk, cards):
    suite = desk.folder / "suite.csv"
    suite.write_text("kernel,n\n" + "".join(f"{desk.scale},{n}\n" for n in (100, 200, 300)))
    results = desk.json("tune", "--suite", suite)["results"]
    first, second, other = (card.trial.call_count for card in cards)
    assert first and second
    assert [(r["best"]["device"], r["shape"]["n"], r["measured"]) for r in results] == [
        (card.device.name, n, 3) for card in cards[1:] for n in (100, 200, 300)
    ]
    stored = Counter(trial["device"] for trial in desk.trials("scale") if trial["phase"] == "screen")
    assert stored == {cards[0].device.name: 9, "another model": 9}
    assert min(first + second, other) >= 9


def test_a_measurement_waits_while_another_holds_the_card(cards, tmp_path):
    worker = cards[0]
    worker._card_lock, worker.process = tmp_path / "card.lock", mock.Mock()
    with ThreadPoolExecutor(1) as threads, worker._card_lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        measuring = threads.submit(worker.limits)
        assert not wait([measuring], timeout=0.3).done
        worker.process.call.assert_not_called()
    assert measuring.result() is worker.process.call.return_value
