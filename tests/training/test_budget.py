"""Budgets in updates and in minutes, and the estimate of the remaining time."""

import logging
import time

import pytest

from isofm.training import logger
from isofm.training.validation import Validator


@pytest.fixture
def clock(monkeypatch, patch_updates):
    """A fake clock, on which an update takes 2 seconds and each scored sample 0.25."""
    now, compute_scores = [0.0], Validator._compute_scores

    def advance_clock(seconds):
        now[0] += seconds

    def compute_timed_scores(validator, sample_count):
        advance_clock(sample_count / 4)
        return compute_scores(validator, sample_count)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Validator, "_compute_scores", compute_timed_scores)
    patch_updates(range(1000), lambda _: advance_clock(2))
    return now


def test_a_larger_budget_extends_the_run(run):
    run.train(post_training=0)
    run.train(updates=12)
    assert [line["update"] for line in run.read_metrics()] == [8, 12]
    assert run.read_last_checkpoint().tensors["flow.optimizer.step"] == 12


@pytest.mark.parametrize("eval_count", [0, 1, 2])
@pytest.mark.parametrize(("post_training", "scored_step_counts"), [(0, 3), (0.5, 1)])
def test_minutes_cover_the_whole_command_and_can_be_raised(
    run, clock, eval_count, post_training, scored_step_counts
):
    run.train(updates=None, minutes=1, post_training=post_training, eval_count=eval_count, eval_samples=40)
    assert 56 <= clock[0] <= 61  # the last update may end after the deadline
    assert sum("score" in line for line in run.read_metrics()) == scored_step_counts * eval_count
    run.train(updates=None, minutes=1.75)
    assert 101 <= clock[0] <= 106


def test_the_status_line_has_the_remaining_time_after_resuming(interrupted_run, clock, caplog, monkeypatch):
    monkeypatch.setattr(logger, "STATUS_LINE_SECONDS", 4)
    with caplog.at_level(logging.INFO, "isofm"):
        interrupted_run.train()
    assert "Training: 75% (post-training), update 6, 0:00:04 left" in caplog.messages
