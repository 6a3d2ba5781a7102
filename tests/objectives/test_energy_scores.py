import numpy as np
import pytest
import torch

import isofm
from isofm.objectives.base import Batch
from isofm.objectives.energy import EnergyScores, repeat_examples

UNBOUNDED = torch.tensor([-torch.inf, torch.inf])


def test_a_pair_shares_its_example_and_condition_but_not_its_noise():
    rows = torch.arange(4)
    batch = repeat_examples(Batch(rows, rows, rows, rows, rows, {"vector": rows}, rows))
    assert batch.x0.tolist() == [0, 1, 2, 3]
    assert batch.x1.tolist() == batch.condition["vector"].tolist() == [0, 0, 2, 2]


def test_every_score_prefers_the_true_conditional_distribution():
    conditions = (torch.randn(256, 2, 9, 12) * 2 * torch.rand(256, 1, 1, 1)).repeat_interleave(2, 0)
    examples, noise = conditions + torch.randn_like(conditions), torch.randn_like(conditions)
    scores = EnergyScores((2, 9, 12))
    expected = scores(conditions + noise, examples, UNBOUNDED)
    for samples in (conditions, conditions + 2 * noise, conditions.roll(2, 0) + noise):
        assert all(loss > expected[name] for name, loss in scores(samples, examples, UNBOUNDED).items())


@pytest.mark.parametrize("side", [1, 8])
def test_blank_samples_have_a_finite_gradient(side):
    samples = torch.zeros(4, 1, side, side, requires_grad=True)
    sum(EnergyScores((1, side, side))(samples, torch.randn_like(samples), UNBOUNDED).values()).backward()
    assert samples.grad.isfinite().all() and samples.grad.any()


def test_one_evaluation_has_the_spread_that_its_condition_sets():
    rng = np.random.default_rng(0)
    deviations = rng.uniform(0.5, 2, (1000, 1))
    fields = rng.normal(size=(1000, 2, 8, 8)) * deviations[..., None, None]
    data = {"data": fields.astype(np.float32), "condition": deviations}
    generator = isofm.train(data, net="unet-tiny", updates=100, batch_size=32, post_training=0.8)
    assert generator.nfe() == 1
    for deviation in (0.7, 1.8):
        assert generator.sample(64, condition=[deviation], seed=0).std() == pytest.approx(deviation, rel=0.15)
