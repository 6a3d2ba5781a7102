"""The robot policy and forecasting examples, at a small size."""

from functools import partial

import pytest

import isofm


@pytest.fixture(autouse=True)
def _use_tiny_network(monkeypatch):
    monkeypatch.setattr(isofm, "train", partial(isofm.train, net="seq-tiny", batch_size=128))


def test_policy_fetches_the_item_by_either_side(load_example):
    _, policy = load_example("robot_policy.py")["main"](["--updates", "600", "--episodes", "200"]).values()
    assert policy["succeeds"] > 0.7
    assert 0.3 < policy["goes left"] < 0.7
    assert policy["closed"] + policy["open"] == pytest.approx(1)


def test_forecasts_score_close_to_the_true_dynamics(load_example):
    optimal, model, unconditional = load_example("forecasting.py")["main"](["--updates", "300"]).values()
    assert model - optimal < 0.3 * (unconditional - optimal)
