import numpy as np
import pytest
import torch

from isofm.metrics.features import Features
from isofm.metrics.memorization import MemorizationDetector, detect_memorization

IDENTITY = Features("identity", lambda x: x, torch.device("cpu"))


@pytest.mark.parametrize("size", [1, 2, 50])
@pytest.mark.parametrize("fraction", [0, 0.5, 1])
def test_metric_is_the_fraction_of_copies(size, fraction):
    training, samples = torch.randn(1500, size), torch.randn(1000, size)
    samples[: int(1000 * fraction)] = training[: int(1000 * fraction)]
    metrics = MemorizationDetector(training.numpy(), IDENTITY).compute_metrics(samples)
    assert metrics["copies"] == pytest.approx(fraction, abs=0.06)


def test_noisy_copies_are_detected_and_averages_are_not():
    training = torch.randn(600, 50)
    detector = MemorizationDetector(training.numpy(), IDENTITY)
    assert detector.compute_metrics(training + 0.1 * torch.randn(600, 50)) == {"copies": 1}
    assert detector.compute_metrics(0.1 * torch.randn(600, 50)) == {"copies": 0}


def test_copies_of_duplicated_examples_are_detected():
    training = torch.randn(100, 20)
    assert detect_memorization(training[:40] + 0.01, [training, training[:40]]).all()


def test_batched_search_equals_a_full_sort():
    queries, training = torch.randn(300, 2).double(), torch.randn(200, 2).double()
    nearest, second_nearest = torch.cdist(queries, training).sort().values[:, :2].T
    assert detect_memorization(queries, training.split(7)).equal(3 * nearest < second_nearest)


def test_metric_is_omitted_if_most_examples_are_duplicates():
    training = np.random.default_rng(0).integers(0, 3, (200, 2))
    assert MemorizationDetector(training, IDENTITY).compute_metrics(torch.from_numpy(training)) == {}
