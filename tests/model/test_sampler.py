"""Which network, solver and step count serve each request."""

from pathlib import Path

import numpy as np
import pytest
import torch

from isofm import load, sample

VECTORS = {"data": np.random.default_rng(0).normal(size=(50, 3)), "labels": np.arange(50) % 2}
TWO_STAGE = {"is_two_stage": True, "supports_guidance": True}
MODELS = {
    "one-step": TWO_STAGE | {"student_times": (0.25, 1)},
    "two-step": TWO_STAGE | {"student_times": (0, 0.5, 1)},
    "pretraining": TWO_STAGE,
    "one-stage": {},
}


@pytest.mark.parametrize(
    ("model", "options", "network", "solver", "steps", "nfe"),
    [
        ("one-step", {}, "student", "euler", 1, 1),
        ("one-step", {"steps": 1, "solver": "euler"}, "student", "euler", 1, 1),
        ("one-step", {"steps": 2}, "student", "euler", 1, 1),
        ("one-step", {"steps": 15}, "student", "euler", 1, 1),
        ("one-step", {"steps": 16}, "net", "adams-bashforth", 16, 16),
        ("one-step", {"steps": 40}, "net", "adams-bashforth", 40, 40),
        ("one-step", {"steps": 20, "solver": "euler"}, "net", "euler", 20, 20),
        ("one-step", {"steps": 1, "guidance": 2}, "net", "adams-bashforth", 16, 32),
        ("one-step", {"steps": 4, "solver": "adams-bashforth"}, "net", "adams-bashforth", 16, 16),
        ("one-step", {"steps": 2, "solver": "heun"}, "net", "heun", 8, 16),
        ("one-step", {"steps": 9, "solver": "midpoint"}, "net", "midpoint", 9, 18),
        ("two-step", {}, "student", "euler", 2, 2),
        ("two-step", {"steps": 1}, "student", "euler", 2, 2),
        ("pretraining", {}, "net", "adams-bashforth", 16, 16),
        ("pretraining", {"steps": 1}, "net", "adams-bashforth", 16, 16),
        ("one-stage", {}, "net", "euler", 2, 2),
        ("one-stage", {"steps": 1}, "net", "euler", 1, 1),
        ("one-stage", {"steps": 32}, "net", "euler", 32, 32),
    ],
    ids=str,
)
def test_request_selects_the_network_solver_and_steps_and_warns_of_a_change(
    create_generator, caplog, model, options, network, solver, steps, nfe
):
    generator = create_generator(VECTORS, std=0.2, **MODELS[model])
    noise, condition = generator.inputs(5, seed=0)
    if network == "student":
        times = generator.metadata.student_times
        x = sample(generator.model.student, (1 - times[0]) * noise, times=times, condition=condition)
    else:
        velocity = generator.velocity(options.get("guidance", 1))
        x = sample(velocity, noise, steps, solver=solver, condition=condition)

    row_counts = []
    getattr(generator.model, network).register_forward_hook(lambda net, inputs, v: row_counts.append(len(v)))
    samples = generator.sample(5, seed=0, **options)
    np.testing.assert_allclose(samples, generator.model.processor.decode(x), atol=1e-6)
    assert sum(row_counts) / 5 == generator.nfe(**options) == nfe
    if options.get("steps", steps) == steps:
        assert not caplog.messages
    else:
        (record,) = caplog.records
        assert record.levelname == "WARNING"
        assert (
            record.message.startswith(f"Taking {steps} step") and f"not {options['steps']}:" in record.message
        )


def test_each_step_change_is_reported_once_with_its_remedy(create_generator, caplog):
    generator = create_generator(VECTORS, **MODELS["one-step"])
    for steps in (4, 4, 2):
        generator.sample(1, steps=steps)
    first, second = caplog.messages
    assert "`steps=4`" in first and "`steps=2`" in second


def test_a_calibrated_format_1_model_warns_when_it_takes_fewer_steps(caplog):
    generator = load(Path(__file__).parents[1] / "fixtures/format-1/unet-clusters/run", device="cpu")
    largest = max(generator.metadata.calibrations)
    expected = generator.sample(2, steps=largest, seed=0)
    generator.sample(2, steps=10, solver="midpoint")
    assert not caplog.messages and generator.nfe(10, solver="midpoint") == 20

    np.testing.assert_array_equal(generator.sample(2, steps=50, seed=0), expected)
    (message,) = caplog.messages
    assert message.startswith(f"Taking {largest} step") and "not 50" in message and "calibrated" in message
    assert generator.nfe(50) == largest


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator: generator.sample(1),
        lambda generator: next(generator.batches(1)).examples,
        lambda generator: generator.inputs(1)[0].numpy(),
    ],
    ids=["sample", "batches", "inputs"],
)
def test_unseeded_calls_differ_and_follow_the_global_seed(create_generator, draw):
    generator = create_generator(VECTORS)

    def draw_sequence(seed):
        torch.manual_seed(seed)
        return np.concatenate([draw(generator) for _ in range(10)])

    assert len(np.unique(np.concatenate([draw_sequence(1), draw_sequence(2)]), axis=0)) == 20
    np.testing.assert_array_equal(draw_sequence(1), draw_sequence(1))


def test_a_seeded_call_leaves_the_global_rng_state_unchanged(create_generator):
    generator = create_generator(VECTORS)
    state = torch.get_rng_state()
    generator.sample(2, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
