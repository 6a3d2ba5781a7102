"""Probabilistic forecasting: sample the future of a time series given its past, in one evaluation.

The series is a noisy oscillator with known dynamics, so the best possible forecast can be scored too.

    python examples/forecasting.py
"""

import argparse

import numpy as np
import torch

import isofm
from isofm.metrics.distances import energy_score

PAST_LENGTH, FUTURE_LENGTH, FORECAST_COUNT = 8, 24, 16
TRANSITION = 0.97 * np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]])
NOISE_STD = 0.25


def simulate_series(state, length, rng):
    """Continue each `state` (N, 2) for `length` timesteps: (N, length, 2)."""
    states = [state]
    for _ in range(length):
        states.append(states[-1] @ TRANSITION + rng.normal(0, NOISE_STD, state.shape))
    return np.stack(states[1:], axis=1).astype(np.float32)


def sample_windows(count, rng):
    series = simulate_series(rng.normal(size=(count, 2)), PAST_LENGTH + FUTURE_LENGTH, rng)
    return series[:, :PAST_LENGTH], series[:, PAST_LENGTH:]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--updates", type=int, default=1000)
    args = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    (train_past, train_future), (past, future) = sample_windows(20_000, rng), sample_windows(500, rng)
    generator = isofm.train({"data": train_future, "condition": train_past}, updates=args.updates)

    past = past.repeat(FORECAST_COUNT, axis=0)
    forecasts = {
        "true dynamics": simulate_series(past[:, -1], FUTURE_LENGTH, rng),
        "isofm, 1 evaluation": generator.sample(len(past), condition=past, seed=0),
        "ignoring the past": train_future[: len(past)],
    }
    scores = {
        name: energy_score(torch.tensor(samples).unflatten(0, (-1, FORECAST_COUNT)), torch.tensor(future))
        for name, samples in forecasts.items()
    }
    for name, score in scores.items():
        print(f"{name:20} energy score {score:.3f}")
    return scores


if __name__ == "__main__":
    main()
